"""One self-contained page on a run, an evaluation or a comparison."""

from collections import deque
from itertools import islice
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from trl_ext.data.convert import new_file
from trl_ext.errors import InputError
from trl_ext.evaluation import charts
from trl_ext.evaluation.benchmarks.summary import balance, benchmark_table, benchmark_warnings
from trl_ext.evaluation.diagnosis import diagnose, doubts_about_rows
from trl_ext.evaluation.measures import decimals_for, describe_all, measure_of, measure_table
from trl_ext.evaluation.ranking import ranking_table, verdict
from trl_ext.evaluation.stored import IN_A_RUN, ROWS, read_benchmarks, read_comparison, read_evaluation
from trl_ext.rewards.texts import transcript
from trl_ext.runs.files import read_lines, to_json
from trl_ext.runs.record import SAMPLES, read_run

SHOWN_ROWS = 12
SETTINGS = ("learning_rate", "num_train_epochs", "per_device_train_batch_size", "beta", "max_length", "seed")
OF_EACH_RUN = ("output_dir", "logging_dir", "run_name", "seed")


def write_report(folder: Path, output: Path | None = None, title: str | None = None) -> tuple[Path, list[str]]:
    """Returns the page's path, and its warnings."""
    content, output = describe_folder(folder), output or folder / "report.html"
    content["title"] = title or content["title"]
    templates = Environment(loader=PackageLoader(__package__, ""), autoescape=True, undefined=StrictUndefined)
    with new_file(output) as file:
        file.write(templates.get_template("report.html.jinja").render(content, frame=charts))
    return output, content["warnings"]


def describe_folder(folder: Path) -> dict[str, Any]:
    """The values that the page's template takes, for a run, an evaluation or a comparison."""
    empty: dict[str, Any] = {"lead": None, "intervals": None}
    empty |= {name: [] for name in ("balance", "tables", "charts", "legend", "answers")}
    if comparison := read_comparison(folder):
        return empty | _describe_comparison(folder, comparison)
    run = read_run(folder)
    evaluated = folder / IN_A_RUN if run else folder
    evaluation, benchmarks = read_evaluation(evaluated), read_benchmarks(evaluated)
    if not (run or evaluation or benchmarks):
        raise InputError(f"{folder} holds no run, evaluation or comparison. Give the `output_dir` of one.")
    title, lines = _title(folder, run, evaluation, benchmarks), list(read_lines(folder / "metrics.jsonl"))
    steps = {record.get("step") for record in (evaluation, benchmarks) if run} - {None, run.get("step")}
    outdated = [f"The run has gone on since step {step} was evaluated. Evaluate it again." for step in steps]
    evaluation, benchmarks = ({} if record.get("step") in steps else record for record in (evaluation, benchmarks))
    warnings = diagnose(run, lines, evaluation) + outdated
    content: dict[str, Any] = empty | {"title": title, "warnings": warnings, "charts": charts.curves([lines])}
    if run:
        content |= {"facts": _facts(run), "answers": _last_samples(folder)}
    else:
        content["facts"] = {"Rows": evaluation["rows"]} if evaluation else {}
    if "measures" in evaluation:
        content["facts"] |= {"Base": evaluation["base"] or "none"}
        content["facts"] |= {name.capitalize(): count for name, count in evaluation.get("outcomes", {}).items()}
        content["warnings"] += doubts_about_rows(evaluation)
        heading = "Held out" if evaluation.get("known_held_out") else "Measures"
        content["tables"] = [(f"{heading}, with 95% intervals", measure_table(evaluation))]
        content["answers"] = _side_by_side({"model": evaluated}) or content["answers"]
    if benchmarks:
        _add_benchmarks(content, evaluation, benchmarks)
    return content | {"meanings": _meanings(evaluation.get("measures", {}))}


def _title(folder: Path, run: dict[str, Any], *records: dict[str, Any]) -> str:
    if given := next(filter(None, (record.get("title") for record in records)), None):
        return given
    if not run:
        model = next(filter(None, records))["model"]
        return f"Evaluation of {_name_of(Path(model), read_run(Path(model)))}"
    return (
        f"{_name_of(folder, run)}: {run['trainer'].removesuffix('Trainer')} on {Path(run['model']).name or 'a model'}"
    )


def _name_of(folder: Path, run: dict[str, Any]) -> str:
    config = run.get("config", {})
    if config.get("run_name") not in (None, config.get("output_dir")):
        return config["run_name"]
    path = folder.resolve()
    return f"{path.parent.name}/{path.name}" if path.name.startswith("checkpoint-") else path.name


def _add_benchmarks(content: dict[str, Any], evaluation: dict[str, Any], benchmarks: dict[str, Any]) -> None:
    same = "weights" if "weights" in evaluation else "base"  # the first release kept no hashes
    if evaluation and evaluation[same] != benchmarks[same]:
        content["warnings"].append(
            "The benchmarks and your rows were measured with other weights, another base or another precision. "
            "Evaluate both in one command to set them side by side."
        )
        evaluation = {}
    content["facts"].setdefault("Base", benchmarks["base"] or "none")
    content["facts"]["Benchmark prompts"] = "chats" if benchmarks["settings"]["apply_chat_template"] else "plain text"
    content["warnings"] += benchmark_warnings(benchmarks)
    content["balance"] = balance(evaluation, benchmarks)
    tables = {
        "Benchmarks, with 95% intervals": benchmark_table(benchmarks),
        "The groups' parts, with tests that are corrected for their number": benchmark_table(benchmarks, parts=True),
    }
    content["tables"] = [*content["tables"], *((heading, table) for heading, table in tables.items() if table)]


def _describe_comparison(folder: Path, comparison: dict[str, Any]) -> dict[str, Any]:
    runs, warnings, shown = comparison["runs"], [], dict[str, Any]()
    for run in runs:
        home, name = folder / run["folder"], run["label"]
        if len(comparison["seeds"]) > 1:
            name += f", seed {run['seed']}"
        lines = list(read_lines(home / "metrics.jsonl"))
        if "error" in run:
            warnings.append(f"{name} failed: {run['error']}")
        else:
            found = diagnose(read_run(home), lines, read_evaluation(home / IN_A_RUN))
            warnings += [f"{name}: {warning}" for warning in found]
        if run.get("base_is_unchecked"):
            warnings.append(f"{name}: It has no record of its base, so that may have changed since.")
        if run["status"] == "measured":
            shown.setdefault(run["label"], (home / IN_A_RUN, lines))
    content: dict[str, Any] = {
        "title": comparison.get("title") or "Comparison of methods",
        "facts": {"Base": comparison["base"], "Runs": len(runs), "Seeds": ", ".join(map(str, comparison["seeds"]))},
        "warnings": warnings,
        "meanings": {},
        "legend": list(shown),
        "charts": charts.curves([lines for _, lines in shown.values()]),
    }
    if not (ranking := comparison.get("ranking")):
        return content | {"lead": "There is no ranking yet."}
    measure, names = comparison["rank_by"], list(ranking[0]["measures"])
    labels = [entry["label"] for entry in ranking]
    columns = [describe_all([entry["measures"][name] for entry in ranking]) for name in names]
    everything = [["Method", *names], *zip(labels, *columns, strict=True)]
    rows = "Held-out rows" if comparison.get("known_held_out") else "Rows"
    content["facts"][rows] = max(figure["rows"] for figure in ranking[0]["measures"].values())
    content["warnings"] += doubts_about_rows(comparison)
    tables = {
        "Ranking": ranking_table(comparison),
        "Settings that differed": settings_table(folder, comparison),
        "All measures, with 95% intervals": everything,
    }
    return content | {
        "lead": verdict(comparison),
        "intervals": charts.intervals({entry["label"]: entry["measures"][measure] for entry in ranking}),
        "tables": [(heading, table) for heading, table in tables.items() if table],
        "meanings": _meanings(names),
        "answers": _side_by_side({label: shown[label][0] for label in labels if label in shown}),
    }


def settings_table(folder: Path, comparison: dict[str, Any]) -> list[list[str]]:
    """The settings in which the ranked runs differed. Methods have their own defaults, so some always may."""
    runs = {run["label"]: read_run(folder / run["folder"]) for run in comparison["runs"] if run["status"] == "measured"}
    settings = [run.get("config", {}) | {"steps": run.get("step")} for run in runs.values()]
    table = []
    for name in dict.fromkeys(name for own in settings for name in own if name not in OF_EACH_RUN):
        values = [to_json(own[name]).strip('"') if name in own else "" for own in settings]
        if len(set(values) - {""}) > 1:
            table.append([name, *values])
    return [["Setting", *runs], *table] if table else []


def _facts(run: dict[str, Any]) -> dict[str, Any]:
    facts = {"Status": run["status"], "Steps": run["step"], "Rows": (run.get("data") or {}).get("rows")}
    facts |= {name: run["config"].get(name) for name in SETTINGS}
    return {name: value for name, value in facts.items() if value is not None}


def _meanings(names: Any) -> dict[str, str]:
    return {name: measure_of(name).meaning for name in names}


def _side_by_side(folders: dict[str, Path]) -> list[dict[str, Any]]:
    answered = ((row for row in read_lines(folder / ROWS) if "answers" in row) for folder in folders.values())
    shown = []
    for rows in islice(zip(*answered, strict=False), SHOWN_ROWS):
        base = [("base", answer) for answer in rows[0].get("base_answers", [])[:1]]
        answers = [*base, *((label, row["answers"][0]) for label, row in zip(folders, rows, strict=True))]
        decimals = decimals_for(answer["reward"] for _, answer in answers)
        cards = [(label, _notes(answer, decimals), answer["text"]) for label, answer in answers]
        shown.append({"prompt": transcript(rows[0]["prompt"]), "cards": cards})
    return shown


def _last_samples(folder: Path) -> list[dict[str, Any]]:
    groups: dict[str, list[Any]] = {}
    samples = deque(read_lines(folder / SAMPLES), 32)
    decimals = decimals_for(sample["reward"] for sample in samples)
    for sample in samples:
        card = f"step {sample['step']}", _notes(sample, decimals), transcript(sample["completion"])
        groups.setdefault(transcript(sample["prompt"]), []).append(card)
    return [{"prompt": prompt, "cards": cards} for prompt, cards in list(groups.items())[-SHOWN_ROWS:]]


def _notes(answer: dict[str, Any], decimals: int) -> str:
    notes = [f"{answer['tokens']} tokens"] if "tokens" in answer else []
    if answer["stop_reason"] == "length":
        notes.append("cut short")
    if answer["reward"] is not None:
        notes.append(f"reward {answer['reward']:.{decimals}f}")
    return ", ".join(notes)
