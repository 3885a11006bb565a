"""Run a model and its base on lm-eval's tasks, and write `benchmarks.json` and `benchmark_rows.jsonl`."""

import json
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

import lm_eval
import numpy as np
from lm_eval.defaults import DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED

from trl_ext.cache import Store
from trl_ext.errors import InputError, logger
from trl_ext.evaluation.benchmarks.catalogue import NEEDS_TRUST, Catalogue
from trl_ext.evaluation.benchmarks.figures import Results, figures
from trl_ext.evaluation.benchmarks.model import EngineLM
from trl_ext.evaluation.config import BenchmarkConfig, EvalConfig
from trl_ext.evaluation.evaluation import describe_models
from trl_ext.evaluation.observing import Observer
from trl_ext.evaluation.stored import BENCHMARK_ROWS, BENCHMARKS, FORMAT_VERSION, read_benchmarks
from trl_ext.runs.files import to_json, write_versioned, write_whole
from trl_ext.runs.folder import check_writable, locked, set_aside


class Benchmarks:
    """Loads the tasks and their data at once, so that a fault in them shows before any model runs."""

    def __init__(self, config: BenchmarkConfig, measuring: EvalConfig) -> None:
        self.config, self._measuring = config, measuring
        manager = Catalogue(config, measuring.trust_remote_code).manager
        with self._running_task_code("loaded"):
            self._loaded = manager.load(config.tasks)
        tasks, self._warnings = self._loaded["tasks"], list[str]()
        # As in lm-eval, a task that is set to take no examples never gets any.
        fixed = [name for name, task in tasks.items() if task.get_config("num_fewshot") == 0]
        if config.num_fewshot and fixed:
            self._warnings.append(f"`num_fewshot` does not apply to {_listed(fixed)}, which must take no examples.")
        if config.num_fewshot is not None:
            for name in tasks.keys() - fixed:
                tasks[name].set_config("num_fewshot", config.num_fewshot)

    def run(
        self, observers: list[Observer], folder: Path, system_prompt: str | None, title: str | None = None
    ) -> dict[str, Any]:
        """`observers` are the model and any base. Each result is cached, so a repeated run goes on from there."""
        check_writable(folder)
        models = [self._as_lm(observer) for observer in observers]
        with locked(folder):
            sides = [self._evaluate(model, system_prompt) for model in models]
            warnings = self._warnings + [
                f"{model.contexts_cut:,} of the benchmarks' prompts lost their beginning, to fit the context of "
                f"{model.max_length:,} tokens that {side} has."
                for side, model in zip(("the model", "the base"), models, strict=False)
                if model.contexts_cut
            ]
            record = describe_models(observers) | {
                "title": title,
                "settings": vars(self.config) | {"system_prompt": system_prompt, "lm_eval": lm_eval.__version__},
                "figures": figures(self._loaded, sides),
                "warnings": warnings,
            }
            record, earlier = json.loads(to_json(record)), read_benchmarks(folder)
            if earlier and any(earlier[name] != record[name] for name in ("weights", "settings", "figures")):
                aside = set_aside(folder, [folder / BENCHMARK_ROWS, folder / BENCHMARKS])
                logger.info(f"The earlier benchmark results are now in {aside}.")
            write_whole(folder / BENCHMARK_ROWS, "".join(to_json(row) + "\n" for row in _rows(sides)))
            write_versioned(folder / BENCHMARKS, FORMAT_VERSION, record)
        return record

    def check_templates(self, observers: list[Observer]) -> None:
        for observer in observers:
            if self.config.apply_chat_template and not observer.model.tokenizer.chat_template:
                raise InputError(
                    f"{observer.model.name} has no chat template. Leave out `apply_chat_template`, "
                    "so that both models get the tasks as plain text."
                )

    def _as_lm(self, observer: Observer) -> EngineLM:
        store = Store("evaluation", observer.fingerprint)
        return EngineLM(observer.model, seed=self._measuring.sampling_seed, store=store)

    def _evaluate(self, model: EngineLM, system_prompt: str | None) -> Results:
        logger.info(f"Running {_listed(self.config.tasks or [])} on {model.local.name}.")
        with self._running_task_code("run"):
            for task in self._loaded["tasks"].values():
                task.set_fewshot_seed(DEFAULT_OTHER_SEED)
            results = lm_eval.evaluate(
                lm=model,
                task_dict=self._loaded,
                limit=self.config.task_limit,
                bootstrap_iters=0,
                system_instruction=system_prompt,
                apply_chat_template=self.config.apply_chat_template,
                fewshot_as_multiturn=True,
            )
        return Results(results)

    @contextmanager
    def _running_task_code(self, done: str) -> Iterator[None]:
        """With lm-eval's own seeds, so that both models get the examples and the order of choices that it gives."""
        random.seed(DEFAULT_RANDOM_SEED)
        np.random.seed(DEFAULT_OTHER_SEED)
        with _refusing_hub_metrics(not self._measuring.trust_remote_code):
            try:
                yield
            except (InputError, MemoryError, FloatingPointError):
                raise
            except Exception as error:  # each of the Hub's, the network's and the tasks' own
                if done == "run" and isinstance(error, RuntimeError | OSError):  # the device's or the disk's
                    raise
                names = _listed(self.config.tasks or [])
                raise InputError(f"{names} cannot be {done}: {type(error).__name__}: {error}") from error


@contextmanager
def _refusing_hub_metrics(refuses: bool) -> Iterator[None]:
    """Some tasks call `evaluate.load`, which downloads a metric's code and runs it without asking."""

    def load(name: str, *_: Any, **__: Any) -> None:
        raise InputError(NEEDS_TRUST.format(f"A task's metric `{name}`"))

    stand_in, real = ModuleType("evaluate"), sys.modules.get("evaluate")
    vars(stand_in).update(load=load, combine=load, __spec__=ModuleSpec("evaluate", None))
    if refuses:
        sys.modules["evaluate"] = stand_in
    try:
        yield
    finally:
        if real:
            sys.modules["evaluate"] = real
        elif refuses:
            del sys.modules["evaluate"]


def _rows(sides: list[Results]) -> Iterator[dict[str, Any]]:
    """One for each document and filter."""
    for task in sides[0].samples:
        for samples in zip(*(side.samples[task] for side in sides), strict=True):
            first = samples[0]
            row = {"task": task, "document": first["doc_id"], "filter": first["filter"]}
            row |= {"prompt": first["arguments"][0][0], "reference": first["target"]}
            for prefix, sample in zip(("", "base_"), samples, strict=False):
                row[f"{prefix}responses"] = sample["resps"]
                row[f"{prefix}measures"] = {metric: _plain(sample[metric]) for metric in sample["metrics"]}
            yield row


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else value


def _listed(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
