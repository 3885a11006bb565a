"""The measures by name, and their summary over rows."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from trl_ext.evaluation.statistics import difference, estimate, mean_of_known

Figure = dict[str, Any]  # a mean, with its interval


class Measure(NamedTuple):
    meaning: str
    is_share: bool = False
    sign: int = 0  # 1 if more is better, -1 if less is, and 0 if neither


# The first of these that is measured and has a sign ranks the models. A name may have a suffix, as in `pass@4`.
MEASURES = {
    "win_rate": Measure("The judge prefers it to the base; a tie counts half", True, 1),
    "answer_tokens": Measure("The length of its answers"),
    "reward": Measure("The reward of its answers", sign=1),
    "pass": Measure("Any of this many answers passes", True, 1),
    "rubric": Measure("The judge's grade", True, 1),
    "tool_arguments": Measure("It calls the logged tools with the logged arguments", True, 1),
    "tool_names": Measure("It calls the logged tools", True, 1),
    "tool_needless": Measure("It calls a tool where the log has none", True),
    "accuracy": Measure("The chosen answer is the likelier", True, 1),
    "accuracy_per_token": Measure("The chosen answer is the likelier per token", True, 1),
    "accuracy_over_base": Measure("It has moved from the base toward the preference", True, 1),
    "nll": Measure("The loss per token on good answers", sign=-1),
    "kl_from_base": Measure("Drift: KL divergence per token on the data's answers"),
    "answers_cut": Measure("The answer ran into the length limit", True),
    "turns": Measure("Its turns in an episode"),
    "episodes_failed": Measure("The agent raised or ran out of time", True),
}
OUTCOMES = {1: "wins", 0.5: "ties", 0: "losses", None: "unreadable"}


def measure_of(name: str) -> Measure:
    return MEASURES[stem_of(name)]


def column(rows: list[dict[str, Any]], name: str, side: str = "measures") -> list[float | None]:
    """A value for each prompt or task. Rows that share one are not independent, so they count as one."""
    by_prompt: dict[Any, list[float | None]] = {}
    for number, row in enumerate(rows):
        by_prompt.setdefault(str(row.get("task") or row.get("prompt") or "") or number, []).append(row[side].get(name))
    return list(map(mean_of_known, by_prompt.values()))


def summarise(rows: list[dict[str, Any]]) -> dict[str, Any]:
    measures = {}
    names = dict.fromkeys(name for row in rows for name in row["measures"])
    for name in sorted(names, key=lambda name: list(MEASURES).index(stem_of(name))):
        measured, is_share = [row for row in rows if name in row["measures"]], measure_of(name).is_share
        ours, theirs = column(measured, name), column(measured, name, "base_measures")
        measures[name] = estimate(ours, is_share)
        if any(value is not None for value in theirs):
            measures[name] |= {"base": estimate(theirs, is_share), "change": difference(ours, theirs)}
    if "win_rate" not in measures:
        return {"measures": measures}
    counts = Counter(row["measures"].get("win_rate") for row in rows)
    return {"measures": measures, "outcomes": {name: counts[value] for value, name in OUTCOMES.items()}}


def are_tied(first: float | None, second: float | None) -> bool:
    """Equal but for the rounding of float32."""
    return first is not None and second is not None and math.isclose(first, second, rel_tol=1e-6, abs_tol=1e-9)


def decimals_for(values: Iterable[float | None]) -> int:
    """How many decimals to print: enough for the values' size, and to tell any two that differ apart."""
    known = sorted(value for value in values if value is not None)
    size = max(map(abs, known), default=0)
    if size >= 10:
        decimals = 1
    elif 0 < size < 0.01:
        decimals = 4
    else:
        decimals = 3
    apart = [(low, high) for low, high in pairwise(known) if not are_tied(low, high)]
    while any(round(low, decimals) == round(high, decimals) for low, high in apart):
        decimals += 1
    return decimals


def describe_all(figures: Sequence[Figure | None], signed: bool = False, intervals: bool = True) -> list[str]:
    """Format figures with the same decimals, as `0.620 (0.480 to 0.740)`. `signed` ones must also differ from 0."""
    means = [figure["mean"] for figure in figures if figure]
    form = f"{'+' if signed else ''}z.{decimals_for([*means, 0.0] if signed else means)}f"

    def describe(figure: Figure | None) -> str:
        if not figure or figure["mean"] is None:
            return "none" if figure else ""
        if figure["low"] is None or not intervals:
            return f"{figure['mean']:{form}}"
        return f"{figure['mean']:{form}} ({figure['low']:{form}} to {figure['high']:{form}})"

    return list(map(describe, figures))


def describe_gap(gap: Figure | None, first: float | None, second: float | None, intervals: bool = True) -> str:
    """Format `gap`, which is the difference between the means `first` and `second`."""
    if not gap or are_tied(first, second):
        return "tie" if gap else ""
    (words,) = describe_all([gap], signed=True, intervals=intervals)
    return f"{words}, within noise" if gap["within_noise"] else words


def describe_row(figure: Figure) -> list[str]:
    """The cells for the model, the base, the change and the number of rows."""
    change = describe_gap(figure.get("change"), figure["mean"], figure.get("base", {}).get("mean"))
    rows = f"{figure['rows']}, and {figure['missing']} with no score" if figure["missing"] else str(figure["rows"])
    return [*describe_all([figure, figure.get("base")]), change, rows]


def measure_table(summary: dict[str, Any]) -> list[list[str]]:
    table = [["Measure", "Model", "Base", "Change", "Rows"]]
    table += [[name, *describe_row(figure)] for name, figure in summary["measures"].items()]
    return table if summary["base"] else [[*row[:2], row[4]] for row in table]


def stem_of(name: str) -> str:
    """A measure's name without its suffix: `pass` for `pass@4`, and `rubric` for `rubric/brief`."""
    return name.partition("/")[0].partition("@")[0]
