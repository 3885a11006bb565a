"""An evaluation and its folder: `evaluation.json` and `rows.jsonl`."""

import json
import uuid
from pathlib import Path
from typing import Any

import xxhash
from tqdm.auto import tqdm

from trl_ext.errors import InputError, logger
from trl_ext.evaluation.cases import Case, read_cases
from trl_ext.evaluation.config import EvalConfig
from trl_ext.evaluation.evaluator import Evaluator
from trl_ext.evaluation.measures import summarise
from trl_ext.evaluation.observing import Observer
from trl_ext.evaluation.stored import FORMAT_VERSION, ROWS, SUMMARY, read_evaluation
from trl_ext.functions import names_function
from trl_ext.rewards.calling import name_of
from trl_ext.runs.files import read_lines, to_json, write_versioned, write_whole
from trl_ext.runs.folder import check_writable, locked, set_aside
from trl_ext.runs.record import read_run
from trl_ext.sequences import batched

HOW_TO_RUN = ("generation_rows", "judge_key_env", "skip_bad_rows", "trust_remote_code", "max_rows")


def base_of(model: str) -> str | None:
    """The model that a run, its checkpoint or an adapter began with."""
    folder = Path(model).expanduser()
    if run := read_run(folder.parent if folder.name.startswith("checkpoint-") else folder):
        return run["model"] or None
    adapter = folder / "adapter_config.json"
    return json.loads(adapter.read_bytes()).get("base_model_name_or_path") if adapter.exists() else None


def evaluate(evaluator: Evaluator, model: Any, dataset: Any, folder: Path, task: str | None = None) -> dict[str, Any]:
    """Returns the summary. Rows that `folder` holds from the same models, data and settings are not measured again."""
    check_writable(folder)
    config, observer = evaluator.config, Observer(evaluator.load(model), evaluator.config)
    observers = [observer, *filter(None, [evaluator.base])]
    cases = read_cases(dataset, [it.model.encoder for it in observers], task, config.max_rows, config.skip_bad_rows)
    if config.needs_answers and "prompt" not in cases[0].values:
        raise InputError("Rewards and judges need prompts, and the data is plain text.")
    if not (config.needs_answers or cases[0].has_answers):
        raise InputError("The data has only prompts, so there is nothing to measure. Give `reward_funcs` or a `judge`.")
    settings = {name: _named(value) for name, value in vars(config).items()}
    record: dict[str, Any] = {
        "model": observer.model.name,
        "base": evaluator.base and evaluator.base.model.name,
        "settings": settings,
        "rows": len(cases),
        "fingerprint": _fingerprint(observers, cases, settings, config),
    }
    kl_base = evaluator.comparable_base(observer.model)
    answered = len(cases) if config.needs_answers else config.shown_answers
    with locked(folder):
        rows = _earlier_rows(folder, record["fingerprint"])
        write_versioned(folder / SUMMARY, FORMAT_VERSION, record | {"status": "running"})
        with tqdm(desc="Evaluating", total=len(cases), initial=len(rows), unit=" rows", delay=1) as bar:
            for some in batched(cases[len(rows) :], max(1, config.generation_rows // config.samples)):
                results = evaluator.measure(observer, some, answered - len(rows), kl_base)
                with (folder / ROWS).open("a", encoding="utf-8") as file:
                    file.writelines(to_json(result) + "\n" for result in results)
                rows += json.loads(to_json(results))
                bar.update(len(some))
        record |= {"status": "completed"} | summarise(rows)
        write_versioned(folder / SUMMARY, FORMAT_VERSION, record)
    return record


def _earlier_rows(folder: Path, fingerprint: str) -> list[Any]:
    earlier = read_evaluation(folder)
    if not earlier and (folder / ROWS).exists():
        raise InputError(f"{folder} holds a {ROWS} that is no evaluation's. Choose another `output_dir`.")
    if earlier and earlier["fingerprint"] != fingerprint:
        aside = set_aside(folder, [folder / ROWS, folder / "report.html", folder / SUMMARY])
        logger.info(f"The model, data or settings have changed. The earlier evaluation is now in {aside}.")
    rows = list(read_lines(folder / ROWS))
    write_whole(folder / ROWS, "".join(to_json(row) + "\n" for row in rows))  # less a last line that was cut short
    return rows


def _fingerprint(observers: list[Observer], cases: list[Case], settings: dict[str, Any], config: EvalConfig) -> str:
    deciding = {name: value for name, value in settings.items() if name not in HOW_TO_RUN}
    scorers = list(map(_identity, [*(config.reward_funcs or ()), None if config.judge_url else config.judge]))
    digest = xxhash.xxh3_128(ascii([[it.fingerprint for it in observers], deciding, scorers]).encode())
    for case in cases:
        digest.update(ascii((case.values, case.columns)).encode())
    return digest.hexdigest()


def _identity(scorer: Any) -> Any:
    """What its scores depend on, besides its name. Where that cannot be told, no earlier row is used."""
    if not isinstance(scorer, str):
        return scorer and (scorer.identity() if hasattr(scorer, "identity") else uuid.uuid4().hex)
    if names_function(scorer):
        return Path(scorer.rpartition(":")[0]).read_bytes()
    return [(it.name, it.stat().st_size, it.stat().st_mtime_ns) for it in sorted(Path(scorer).glob("*.safetensors"))]


def _named(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_named, value))
    return value if isinstance(value, str | int | float | dict | None) else name_of(value)
