"""Train several methods on one split, measure each, and rank them."""

import gc
import json
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import torch
import yaml
from accelerate.utils.memory import clear_device_cache

from trl_ext.data.convert import new_file
from trl_ext.data.mixing import Mixture
from trl_ext.errors import InputError, logger
from trl_ext.evaluation import inputs
from trl_ext.evaluation.config import EvalConfig
from trl_ext.evaluation.evaluation import evaluate
from trl_ext.evaluation.evaluator import Evaluator
from trl_ext.evaluation.measures import MEASURES, stem_of
from trl_ext.evaluation.observing import Observer
from trl_ext.evaluation.ranking import choose_measure, rank
from trl_ext.evaluation.split import Split, write_split
from trl_ext.evaluation.stored import COMPARISON, FORMAT_VERSION, IN_A_RUN, INPUTS, ROWS, read_comparison
from trl_ext.evaluation.variants import Variant, variants_of
from trl_ext.methods import METHODS
from trl_ext.options import option, required, take
from trl_ext.processes import run_module, why_it_failed
from trl_ext.runs import checkpoints
from trl_ext.runs.files import read_lines, to_json, write_versioned
from trl_ext.runs.folder import check_writable, locked
from trl_ext.runs.record import read_run, without_secrets
from trl_ext.trainers.data_arguments import DataArguments
from trl_ext.trainers.settings import configure, trainer_class
from trl_ext.yaml_files import read_yaml

HELD_OUT = 0.1
NEEDED_FOR = {"win_rate": "judge", "rubric": "criteria", "reward": "reward_funcs", "pass": "reward_funcs"}
# These options do not affect a run's result, so a run that failed may be tried again with other values.
MAY_CHANGE = ("max_tokens_per_pack", "activation_checkpointing", "save_steps", "logging_steps", "disable_tqdm")


@dataclass
class CompareConfig:
    methods: list[str] = required("Which to train, as dpo,simpo,kto.")
    output_dir: str = required("The folder for the runs and the report. The same command goes on with it.")
    grid: dict[str, Any] | None = option(None, """Values to try: {"learning_rate": [1e-6, 1e-5], "dpo.beta": 0.5}.""")
    seeds: list[int] = option([42], "Each variant is trained once with each.")
    rank_by: str | None = option(None, "None takes the first of win_rate, reward, accuracy and nll that is measured.")
    title: str | None = option(None, "The report's heading.")


class Comparison:
    """Trains each variant with each seed, evaluates the runs, and ranks the variants.

    `training` holds the model, the data, and options of any of the methods.
    """

    def __init__(self, config: CompareConfig, measuring: EvalConfig, training: dict[str, Any]) -> None:
        self.config, self.measuring, self.folder = config, measuring, Path(config.output_dir).expanduser()
        self._data = DataArguments(**take(DataArguments, training))
        self._share = training.get("eval_split", self._data.test_split_size)
        if self._share is not None and (self._data.eval_dataset_name or not 0 < self._share < 1):
            raise InputError("Give either an `eval_split` between 0 and 1, or `eval_dataset_name`.")
        if len(set(config.seeds)) < max(1, len(config.seeds)):
            raise InputError("`seeds` must be one or more different numbers.")
        choose_measure(list(MEASURES), config.rank_by and stem_of(config.rank_by))
        needed = NEEDED_FOR.get(stem_of(config.rank_by or ""))
        if needed and not getattr(measuring, needed):
            raise InputError(f"`rank_by` {config.rank_by} needs `{needed}`.")
        if without_secrets(training) != training or without_secrets(config.grid) != config.grid:
            raise InputError("Each run's settings are saved, so they may hold no token. Set HF_TOKEN instead.")
        own = {item.name for item in fields(DataArguments)} | {"eval_split"}
        shared = {name: value for name, value in training.items() if name not in own}
        methods = [name for words in config.methods for name in words.split(",") if name]
        if not methods:
            raise InputError("`methods` names none. Write it as dpo,simpo,kto.")
        self.variants = variants_of(methods, shared, config.grid or {})
        for variant in self.variants:  # check every config now, before any training
            try:
                configure(trainer_class(variant.method).config_class, self._values(variant, config.seeds[0], "sft"))
            except (InputError, TypeError) as error:
                raise InputError(f"For {variant.label}: {error}") from None
        self._test = self.folder / "data" / "test.jsonl"
        self._measure_names: list[str] = []
        self.base = training["model_name_or_path"]

    def run(self) -> dict[str, Any]:
        """Returns what `comparison.json` holds."""
        check_writable(self.folder)
        with locked(self.folder):
            earlier = read_comparison(self.folder)
            split = self._write_split(may_differ=bool(earlier) and "eval_split" not in earlier)
            evaluator = Evaluator(self.base, self.measuring)
            work = [(variant, seed) for seed in self.config.seeds for variant in self.variants]
            runs = [
                {"label": variant.label, "seed": seed, "folder": f"runs/{variant.folder(seed)}", "status": "waiting"}
                for variant, seed in work
            ]
            self._record: dict[str, Any] = {"base": self.base, "seeds": self.config.seeds, "runs": runs}
            self._record["title"] = self.config.title
            if split.is_as_asked:
                self._record["eval_split"] = self._share
            for run, (variant, seed) in zip(runs, work, strict=True):
                self._write_config(variant.method, self._values(variant, seed, split.task), run)
            self._check_old_runs(evaluator, runs)
            (self.folder / "ranking.md").unlink(missing_ok=True)
            # All training comes before any evaluation, so that no model loaded here takes memory from a run.
            for number, (run, (variant, _)) in enumerate(zip(runs, work, strict=True), 1):
                logger.info(f"Run {number} of {len(runs)}: {run['label']}, seed {run['seed']}.")
                self._train(variant.method, run)
            results = self._measure(evaluator, [run for run in runs if run["status"] == "trained"], split)
            if results:
                measure = choose_measure(self._measure_names, self.config.rank_by)
                self._record |= {"rank_by": measure, "ranking": rank(results, measure)}
            self._save("completed" if results else "failed")
        return self._record

    def _values(self, variant: Variant, seed: int, task: str) -> dict[str, Any]:
        is_supervised = METHODS[variant.method].data == "sft" and task in ("preference", "unpaired")
        home = self.folder.absolute()
        defaults = {"logging_steps": 1, "save_total_limit": 1, "resume_from_checkpoint": "auto"}
        fixed = {
            "dataset_name": [str(home / "data" / ("good.jsonl" if is_supervised else "train.jsonl"))],
            "output_dir": str(home / "runs" / variant.folder(seed)),
            "seed": seed,
        }
        return defaults | variant.values | fixed

    def _write_split(self, may_differ: bool) -> Split:
        train = self._data.load_train()
        if isinstance(train, Mixture) or train.is_stream:
            raise InputError("A comparison takes one data set, and no stream. Join them with `trl-ext data convert`.")
        test, share = self._data.load_named_eval(), self._share or HELD_OUT
        return write_split(train, test, share, self.folder / "data", self.measuring.skip_bad_rows, may_differ)

    def _write_config(self, method: str, values: dict[str, Any], run: dict[str, Any]) -> None:
        folder, values = self.folder / run["folder"], json.loads(to_json(values))
        path = folder / "settings.yaml"
        if path.exists() and _has_begun(folder):
            saved, free = read_yaml(path), (*MAY_CHANGE, "dataset_name", "output_dir")
            if changed := [name for name in saved | values if saved.get(name) != values.get(name) and name not in free]:
                raise InputError(f"{folder} was trained with another `{changed[0]}`. Choose another `output_dir`.")
            inputs.check(folder)
        with new_file(path) as file:
            file.write(f"# trl-ext {method} --config settings.yaml\n{yaml.safe_dump(values)}")

    def _check_old_runs(self, evaluator: Evaluator, runs: list[dict[str, Any]]) -> None:
        """Check the base model of runs made by the first release, which kept no hashes of their inputs."""
        base = Observer(evaluator.load(self.base), self.measuring)
        for run in runs:
            folder = self.folder / run["folder"]
            if _is_trained(folder) and not (folder / INPUTS).exists():
                run["base_is_unchecked"] = not inputs.recognise_base(folder, base, self._test)
        del base
        gc.collect()
        clear_device_cache()

    def _train(self, method: str, run: dict[str, Any]) -> None:
        folder = self.folder / run["folder"]
        if not _is_trained(folder):
            run["status"] = "training"
            self._save("running")
            inputs.note(folder)
            status = run_module(["trl_ext", method, "--config", str(folder / "settings.yaml")], folder / "log.txt")
            inputs.note(folder, only_new=True)  # adds the models that the run had to download
            if not _is_trained(folder):
                return self._fail(run, why_it_failed(status or 0, folder / "log.txt"))
        # The run is complete, so its checkpoints, each three times the model's size, are no longer needed.
        for checkpoint in checkpoints.in_order(folder):
            checkpoints.discard(checkpoint)
        run["status"] = "trained"

    def _measure(self, evaluator: Evaluator, runs: list[dict[str, Any]], split: Split) -> dict[str, Any]:
        results: dict[str, Any] = {}
        if runs and evaluator.base:
            # Load the base now. That fetches any newer revision from the Hub, which `inputs.check` must see.
            _ = evaluator.base.model.model
        for run in runs:
            self._save("running")
            folder = self.folder / run["folder"]
            try:
                inputs.check(folder)
                summary = evaluate(evaluator, str(folder), self._test, folder / IN_A_RUN, trained=split.trained)
            except (FloatingPointError, MemoryError, torch.OutOfMemoryError) as error:
                self._fail(run, str(error))
                continue
            finally:
                gc.collect()
                clear_device_cache()
            run["status"], self._measure_names = "measured", list(summary["measures"])
            self._record |= {name: summary[name] for name in ("trained_rows_left_out", "known_held_out")}
            results.setdefault(run["label"], []).append(list(read_lines(folder / IN_A_RUN / ROWS)))
        if len({tuple(row["row"] for row in rows) for seeds in results.values() for rows in seeds}) > 1:
            raise InputError("The models can read different held-out rows, so they cannot be ranked row by row.")
        return results

    def _fail(self, run: dict[str, Any], reason: str) -> None:
        run |= {"status": "failed", "error": reason}
        logger.warning(f"{run['label']} failed, and the others go on: {reason}")

    def _save(self, status: str) -> None:
        self._record["status"] = status
        write_versioned(self.folder / COMPARISON, FORMAT_VERSION, self._record)


def _has_begun(folder: Path) -> bool:
    return _is_trained(folder) or bool(checkpoints.in_order(folder))


def _is_trained(folder: Path) -> bool:
    run = read_run(folder)
    return run.get("status") == "completed" and run.get("saved_at_step", run.get("model_step")) == run["step"]
