"""An evaluation and its folder: `evaluation.json` and `rows.jsonl`."""

import json
from copy import deepcopy
from pathlib import Path
from typing import Any

import xxhash
from tqdm.auto import tqdm

from trl_ext.errors import InputError, logger
from trl_ext.evaluation.cases import Case
from trl_ext.evaluation.evaluator import Evaluator
from trl_ext.evaluation.measures import summarise
from trl_ext.evaluation.observing import Observer
from trl_ext.evaluation.scoring import Judge
from trl_ext.evaluation.served import trained_system_prompt
from trl_ext.evaluation.stored import FORMAT_VERSION, ROWS, SUMMARY, read_evaluation
from trl_ext.generation.local_model import LocalModel
from trl_ext.rewards.calling import name_of
from trl_ext.runs.files import read_lines, to_json, write_versioned, write_whole
from trl_ext.runs.folder import check_writable, locked, set_aside
from trl_ext.runs.record import read_run
from trl_ext.runs.trained_rows import TrainedRows
from trl_ext.sequences import batched

# The settings that do not change a row's result, and so are no part of the fingerprint.
NOT_IN_FINGERPRINT = ("generation_rows", "judge_key_env", "skip_bad_rows", "trust_remote_code", "max_rows")


def evaluate(
    evaluator: Evaluator,
    model: Any,
    dataset: Any,
    folder: Path,
    task: str | None = None,
    trained: TrainedRows | None = None,
    system_prompt: str | None = None,
    title: str | None = None,
) -> dict[str, Any]:
    """Evaluate a model, write the results into `folder`, and return the summary.

    Rows that `folder` already holds for the same models, data and settings are not measured again. Rows that the model
    or its base was trained on are left out, and `trained` adds any more that the caller knows of. The model and its
    base both get `system_prompt`, which by default is the one that the model was trained with.
    """
    check_writable(folder)
    config, observer = evaluator.config, Observer(evaluator.load(model), evaluator.config)
    evaluator.lend_template(observer.model, dataset, task)
    observers = [observer, *filter(None, [evaluator.base])]
    trained, is_held_out = _trained_rows(observers, trained)
    if system_prompt is None and (system_prompt := trained_system_prompt(observer.model.name)):
        logger.info("Using the system prompt that the model was trained with.")
    cases, left_out = evaluator.read(dataset, [each.model for each in observers], task, trained, system_prompt)
    settings = {name: _named(value) for name, value in vars(config).items()}
    record: dict[str, Any] = describe_models(observers) | {
        "title": title,
        "settings": settings,
        "system_prompt": system_prompt or None,
        "rows": len(cases),
        "trained_rows_left_out": left_out,
        "known_held_out": is_held_out and evaluator.prompts_name_tasks,
        "fingerprint": _fingerprint(observers, cases, settings, evaluator.judge),
    }
    kl_base = evaluator.comparable_base(observer.model)
    answered = len(cases) if config.needs_answers else config.shown_answers
    with locked(folder):
        earlier_reason = read_evaluation(folder).get("why_unreadable")
        rows = _earlier_rows(folder, record["fingerprint"], evaluator, observer, cases)
        record["why_unreadable"] = earlier_reason if rows else None
        write_versioned(folder / SUMMARY, FORMAT_VERSION, record | {"status": "running"})
        # Rewriting the file drops a last line that an interruption cut short.
        write_whole(folder / ROWS, "".join(to_json(row) + "\n" for row in rows))
        with tqdm(desc="Evaluating", total=len(cases), initial=len(rows), unit=" rows", delay=1) as bar:
            for batch in batched(cases[len(rows) :], config.rows_at_once):
                results = evaluator.measure(observer, batch, answered - len(rows), kl_base)
                with (folder / ROWS).open("a", encoding="utf-8") as file:
                    file.writelines(to_json(result) + "\n" for result in results)
                rows += json.loads(to_json(results))
                bar.update(len(batch))
        record |= {"status": "completed"} | summarise(rows)
        if evaluator.judge and (reason := evaluator.judge.why_unreadable()):
            record["why_unreadable"] = reason
        write_versioned(folder / SUMMARY, FORMAT_VERSION, record)
    return record


def describe_models(observers: list[Observer]) -> dict[str, Any]:
    """What a report needs to know of the model and any base, to tell which results belong together."""
    model, *bases = (observer.model for observer in observers)
    hashes = [observer.hash_of_weights for observer in observers]
    return {"model": model.name, "base": bases[0].name if bases else None, "step": _step_of(model), "weights": hashes}


def _trained_rows(observers: list[Observer], known: TrainedRows | None) -> tuple[TrainedRows, bool]:
    """The rows that the model or its base was trained on, and whether the model's record of them is complete."""
    own, *others = (TrainedRows.read(Path(observer.model.home)) for observer in observers)
    is_known = bool(own) and not own.has_gaps
    if known and not own:
        is_known = not any(other.has_gaps for other in others)
    for other in filter(None, [*others, known]):
        own.update(other)
    return own, is_known


def _earlier_rows(
    folder: Path, fingerprint: str, evaluator: Evaluator, model: Observer, cases: list[Case]
) -> list[Any]:
    """The rows that need not be measured again. An evaluation whose results no longer hold is set aside."""
    earlier = read_evaluation(folder)
    if not earlier and (folder / ROWS).exists():
        raise InputError(f"{folder} holds a {ROWS} that is no evaluation's. Choose another `output_dir`.")
    stored = list(read_lines(folder / ROWS))
    rows = deepcopy(stored) if evaluator.keeps_rows and earlier.get("fingerprint") == fingerprint else []
    if evaluator.scores_may_change:
        for batch in batched(zip(cases, rows, strict=False), evaluator.config.rows_at_once):
            evaluator.score_again(model, [case for case, _ in batch], [row for _, row in batch])
        rows = json.loads(to_json(rows))
    if earlier and (earlier["fingerprint"] != fingerprint or rows != stored):
        aside = set_aside(folder, [folder / ROWS, folder / "report.html", folder / SUMMARY])
        reason = "The model, data, settings or scores have changed" if evaluator.keeps_rows else "Episodes are run anew"
        logger.info(f"{reason}. The earlier evaluation is now in {aside}.")
    return [row | {"row": case.where} for case, row in zip(cases, rows, strict=False)]  # the file may have moved


def _fingerprint(observers: list[Observer], cases: list[Case], settings: dict[str, Any], judge: Judge | None) -> str:
    deciding = {name: value for name, value in settings.items() if name not in NOT_IN_FINGERPRINT}
    if not deciding["score_tool_calls"]:  # evaluations that were stored before this option must still match
        del deciding["score_tool_calls"]
    facts = [[observer.fingerprint for observer in observers], deciding, judge and judge.identity()]
    digest = xxhash.xxh3_128(ascii(facts).encode())
    for case in cases:
        digest.update(ascii((case.values, case.columns)).encode())
    return digest.hexdigest()


def _step_of(model: LocalModel) -> int | None:
    """How far the model's run has come, so that its report can tell when it has gone on since."""
    return read_run(Path(model.name).expanduser()).get("step")


def _named(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_named, value))
    return value if isinstance(value, str | int | float | dict | None) else name_of(value)
