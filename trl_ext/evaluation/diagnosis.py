"""Say in plain words what looks wrong with a run."""

from collections.abc import Iterator
from statistics import fmean
from typing import Any

from trl_ext.data.problems import count_rows

Lines = list[dict[str, Any]]


def series(lines: Lines, key: str) -> list[tuple[int, float]]:
    """The step and value of each line of metrics that has `key`."""
    return [(line["step"], line[key]) for line in lines if isinstance(line.get(key), int | float)]


def diagnose(run: dict[str, Any], lines: Lines, evaluation: dict[str, Any]) -> list[str]:
    return [*_run_warnings(run, lines), *_curve_warnings(lines), *_evaluation_warnings(evaluation)]


def doubts_about_rows(summary: dict[str, Any]) -> list[str]:
    """Warnings about whether the rows of an evaluation or a comparison are really held out."""
    doubts = []
    if count := summary.get("trained_rows_left_out"):
        doubts.append(f"Left out {count_rows(count)} whose prompts are in the training data.")
    if not summary.get("known_held_out"):
        doubts.append("Not all of the model's training data is on record, so these rows may not be held out.")
    return doubts


def _start_and_end(lines: Lines, key: str) -> tuple[float, float] | None:
    """A metric's mean over the first quarter of the run and over the last, if it has enough points."""
    values = [value for _, value in series(lines, key)]
    part = max(1, len(values) // 4)
    return (fmean(values[:part]), fmean(values[-part:])) if len(values) >= 4 else None


def _run_warnings(run: dict[str, Any], lines: Lines) -> Iterator[str]:
    if run and run["status"] != "completed":
        error = (run.get("error") or "").strip().rpartition("\n")[2]
        yield f"The run has not finished: at step {run['step']} it was {run['status']}. {error}".strip()
    yield from run.get("warnings") or ()
    for name, count in run.get("trained_rows_left_out", {}).items():
        yield f"Left {count_rows(count)} out of {name}, as their prompts are in the training data."
    if skipped := series(lines, "skipped_steps"):
        yield f"{skipped[-1][1]} steps were skipped, as their loss or gradient was not finite. Lower the learning rate."


def _curve_warnings(lines: Lines) -> Iterator[str]:
    if (chosen := _start_and_end(lines, "logps/chosen")) and chosen[1] < 1.5 * chosen[0] < 0:
        yield (
            f"The chosen answers are collapsing: their log-probability fell from {chosen[0]:.3g} to {chosen[1]:.3g}. "
            "Lower the learning rate, or use a method that holds them up, such as dpo_nll or orpo."
        )
    length, reward = _start_and_end(lines, "completions/mean_length"), _start_and_end(lines, "reward")
    spread = max(_start_and_end(lines, "reward_std") or (0,))
    if length and reward and length[1] > 1.3 * length[0] and reward[1] - reward[0] <= 0.1 * spread:
        yield f"Answers only grow longer: from {length[0]:.1f} to {length[1]:.1f} tokens, with no gain in reward."
    if (flat := _start_and_end(lines, "frac_reward_zero_std")) and flat[1] >= 0.9:
        since = "never vary" if flat[0] >= 0.9 else "no longer vary"
        yield f"Rewards {since} within a group, so there is nothing to learn from. The task is too hard or too easy."
    if (cut := _start_and_end(lines, "completions/clipped_ratio")) and cut[1] > 0.5:
        yield f"{cut[1]:.0%} of answers are cut short. Raise `max_completion_length`."
    if losses := series(lines, "eval_loss"):
        step, least = min(losses, key=lambda point: point[1])
        if losses[-1][1] > 1.1 * least > 0:
            yield f"The evaluation loss has risen since step {step}, so the model is overfitting. Stop there."


def _evaluation_warnings(evaluation: dict[str, Any]) -> Iterator[str]:
    measures = evaluation.get("measures", {})

    def grew(name: str, factor: float) -> bool:
        figure = measures.get(name, {})
        return (
            "change" in figure
            and not figure["change"]["within_noise"]
            and figure["mean"] > factor * figure["base"]["mean"]
        )

    if grew("nll", 1.25):
        nll = measures["nll"]
        yield (
            "Good answers have become much less likely: their loss per token rose from "
            f"{nll['base']['mean']:.3g} to {nll['mean']:.3g}. Read its answers before you trust its accuracy."
        )
    if grew("answer_tokens", 1.3):
        ratio = measures["answer_tokens"]["mean"] / measures["answer_tokens"]["base"]["mean"]
        yield f"Its answers are {ratio:.1f} times as long as the base's, and judges tend to favour length."
    for name, figure in measures.items():
        missing, rows = figure["missing"], figure["rows"] + figure["missing"]
        if missing and name.startswith(("win_rate", "rubric/")):
            reason = evaluation.get("why_unreadable") or "The judge gave no verdict that could be read."
            effect = "so it is blank" if missing == rows else "which may bias it"
            advice = " Try a stronger judge." if missing > 0.1 * rows else ""
            yield f"{missing} of {rows} rows have no `{name}`, {effect}. {reason}{advice}"
        elif missing > 0.1 * rows:
            yield f"{missing} of {rows} rows have no `{name}`, which may bias it."
