"""Rank the variants of a comparison, and say which gaps are within noise."""

import math
from typing import Any

from trl_ext.errors import InputError
from trl_ext.evaluation.measures import column, describe, measure_of
from trl_ext.evaluation.statistics import difference, estimate, mean_of_known, seed_margin

Runs = list[list[dict[str, Any]]]  # for each seed, its rows
BASE = "base"
BESIDE = ("answer_tokens", "nll", "kl_from_base")


def choose_measure(names: list[str], wanted: str | None) -> str:
    usable = [name for name in names if measure_of(name).sign]
    if wanted not in (None, *usable):
        raise InputError(f"`rank_by` must be one of {', '.join(usable)} here, not {wanted!r}.")
    return wanted or usable[0]


def rank(results: dict[str, Runs], measure: str) -> list[dict[str, Any]]:
    """Best first, with the base among them. A row's value is its mean over the seeds."""
    first = next(iter(results.values()))[0]
    # Against itself, the base ties and has not drifted.
    given = {"win_rate": 0.5, "accuracy_over_base": 0.5, "kl_from_base": 0.0}
    base = [
        it | {"measures": {k: v for k, v in given.items() if k in it["measures"]} | it["base_measures"]} for it in first
    ]
    results = results | {BASE: [base]}
    names = list(dict.fromkeys(name for runs in results.values() for row in runs[0] for name in row["measures"]))
    entries: dict[str, Any] = {
        label: {
            "label": label,
            "measures": {name: estimate(_by_row(runs, name), measure_of(name).is_share) for name in names},
            "by_seed": [mean_of_known(column(rows, measure)) for rows in runs],
        }
        for label, runs in results.items()
    }
    means = {label: entry["measures"][measure]["mean"] for label, entry in entries.items()}
    order = sorted(entries, key=lambda it: math.inf if means[it] is None else -measure_of(measure).sign * means[it])

    def gap(label: str, other: str, comparisons: int) -> dict[str, Any] | None:
        if label == other:
            return None
        found = difference(_by_row(results[label], measure), _by_row(results[other], measure), comparisons)
        if not found["within_noise"]:
            seeds = [[value for value in entries[it]["by_seed"] if value is not None] for it in (label, other)]
            found["within_noise"] = abs(found["mean"]) <= math.hypot(
                seed_margin(seeds), (found["high"] - found["low"]) / 2
            )
        return found

    pairs = math.comb(len(order), 2)  # any of them could have come out as the best and another
    return [
        entries[it] | {"against_best": gap(it, order[0], pairs), "against_base": gap(it, BASE, len(order) - 1)}
        for it in order
    ]


def ranking_table(comparison: dict[str, Any]) -> list[list[str]]:
    measure, ranking = comparison["rank_by"], comparison["ranking"]
    beside = [name for name in BESIDE if name in ranking[0]["measures"] and name != measure]
    table = [["Method", measure, "Against the best", "Against the base", *beside]]
    for entry in ranking:
        gaps = [_gap_words(entry[name]) for name in ("against_best", "against_base")]
        others = [describe(entry["measures"][name] | {"low": None}) for name in beside]
        table.append([entry["label"], describe(entry["measures"][measure]), *gaps, *others])
    return table


def verdict(comparison: dict[str, Any]) -> str:
    best, *others = comparison["ranking"]
    if best["measures"][comparison["rank_by"]]["mean"] is None:
        return f"No row has a `{comparison['rank_by']}`, so there is no ranking."
    close = [it["label"] for it in others if it["against_best"]["within_noise"]]
    lead = "No method beat the base" if best["label"] == BASE else f"{best['label']} leads on {comparison['rank_by']}"
    gaps = f"the gap to {', '.join(close)} is within noise" if close else "every gap is beyond noise"
    one_seed = " With one seed, the noise of training is not counted." * (len(comparison["seeds"]) == 1)
    return f"{lead}, and {gaps}.{one_seed}"


def _gap_words(gap: dict[str, Any] | None) -> str:
    return describe(gap | {"low": None}, signed=True) + ", within noise" * gap["within_noise"] if gap else ""


def _by_row(runs: Runs, name: str) -> list[float | None]:
    return [mean_of_known(values) for values in zip(*(column(rows, name) for rows in runs), strict=True)]
