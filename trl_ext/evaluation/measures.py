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


# In the order in which they serve to rank models. A name may go on after a slash or an at sign.
MEASURES = {
    "win_rate": Measure("The judge prefers it to the base; a tie counts half", True, 1),
    "answer_tokens": Measure("The length of its answers"),
    "reward": Measure("The reward of its answers", sign=1),
    "pass": Measure("Any of this many answers passes", True, 1),
    "rubric": Measure("The judge's grade", True, 1),
    "accuracy": Measure("The chosen answer is the likelier", True, 1),
    "accuracy_per_token": Measure("The chosen answer is the likelier per token", True, 1),
    "accuracy_over_base": Measure("It has moved from the base toward the preference", True, 1),
    "nll": Measure("The loss per token on good answers", sign=-1),
    "kl_from_base": Measure("Drift: KL divergence per token on the data's answers"),
    "answers_cut": Measure("The answer ran into the length limit", True),
}
OUTCOMES = {1: "wins", 0.5: "ties", 0: "losses", None: "unreadable"}


def measure_of(name: str) -> Measure:
    return MEASURES[stem_of(name)]


def column(rows: list[dict[str, Any]], name: str, side: str = "measures") -> list[float | None]:
    """A value for each prompt. Rows that share one are not independent, so they count as one."""
    by_prompt: dict[Any, list[float | None]] = {}
    for number, row in enumerate(rows):
        by_prompt.setdefault(str(row["prompt"]) if row.get("prompt") else number, []).append(row[side].get(name))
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
    """The usual number, or as many more as keep any two values that differ from looking the same."""
    known = sorted(value for value in values if value is not None)
    size = max(map(abs, known), default=0)
    decimals = 1 if size >= 10 else 4 if 0 < size < 0.01 else 3
    apart = [(low, high) for low, high in pairwise(known) if not are_tied(low, high)]
    while any(round(low, decimals) == round(high, decimals) for low, high in apart):
        decimals += 1
    return decimals


def describe_all(figures: Sequence[Figure | None], signed: bool = False, intervals: bool = True) -> list[str]:
    """Figures that are read against each other, each as `0.620 (0.480 to 0.740)`. Signed ones are read against 0."""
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
    """`gap` lies between these two means."""
    if not gap or are_tied(first, second):
        return "tie" if gap else ""
    (words,) = describe_all([gap], signed=True, intervals=intervals)
    return f"{words}, within noise" if gap["within_noise"] else words


def measure_table(summary: dict[str, Any]) -> list[list[str]]:
    table = [["Measure", "Model", "Base", "Change", "Rows"]]
    for name, it in summary["measures"].items():
        change = describe_gap(it.get("change"), it["mean"], it.get("base", {}).get("mean"))
        rows = f"{it['rows']}, and {it['missing']} with no score" if it["missing"] else str(it["rows"])
        table.append([name, *describe_all([it, it.get("base")]), change, rows])
    return table if summary["base"] else [[*row[:2], row[4]] for row in table]


def stem_of(name: str) -> str:
    return name.partition("/")[0].partition("@")[0]
