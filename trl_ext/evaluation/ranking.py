"""Rank the variants of a comparison, and say which gaps are within noise."""

import math
from typing import Any

from trl_ext.errors import InputError
from trl_ext.evaluation.measures import are_tied, column, describe_all, describe_gap, measure_of
from trl_ext.evaluation.statistics import difference, estimate, mean_of_known, seed_margin

Runs = list[list[dict[str, Any]]]  # for each seed, its rows
BASE = "base"
EXTRA_COLUMNS = ("answer_tokens", "nll", "kl_from_base")


def choose_measure(names: list[str], wanted: str | None) -> str:
    usable = [name for name in names if measure_of(name).sign]
    if wanted not in (None, *usable):
        raise InputError(f"`rank_by` must be one of {', '.join(usable)} here, not {wanted!r}.")
    return wanted or usable[0]


def rank(results: dict[str, Runs], measure: str) -> list[dict[str, Any]]:
    """Best first, with the base among them. A row's value is its mean over the seeds."""
    first = next(iter(results.values()))[0]
    # Against itself, the base ties and has not drifted.
    neutral = {"win_rate": 0.5, "accuracy_over_base": 0.5, "kl_from_base": 0.0}
    base = []
    for row in first:
        measures = {name: value for name, value in neutral.items() if name in row["measures"]}
        base.append(row | {"measures": measures | row["base_measures"]})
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
    order = _in_order(means, measure_of(measure).sign)

    def gap(label: str, other: str, comparisons: int) -> dict[str, Any] | None:
        if label == other:
            return None
        found = difference(_by_row(results[label], measure), _by_row(results[other], measure), comparisons)
        found["within_noise"] |= are_tied(means[label], means[other])
        if not found["within_noise"]:
            seeds = [[value for value in entries[name]["by_seed"] if value is not None] for name in (label, other)]
            row_margin = (found["high"] - found["low"]) / 2
            found["within_noise"] = abs(found["mean"]) <= math.hypot(seed_margin(seeds), row_margin)
        return found

    pairs = math.comb(len(order), 2)  # the best is picked after the fact, so every pair counts as a comparison
    return [
        entries[label] | {"against_best": gap(label, order[0], pairs), "against_base": gap(label, BASE, len(order) - 1)}
        for label in order
    ]


def _in_order(means: dict[str, float | None], sign: int) -> list[str]:
    """The labels, best first. In a tie the base comes first and the others follow by name."""
    levels: dict[str, float] = {}
    level = math.inf
    for score, label in sorted((math.inf if mean is None else -sign * mean, label) for label, mean in means.items()):
        if not are_tied(score, level):
            level = score
        levels[label] = level
    return sorted(means, key=lambda label: (levels[label], label != BASE, label))


def ranking_table(comparison: dict[str, Any]) -> list[list[str]]:
    measure, ranking = comparison["rank_by"], comparison["ranking"]
    means = {entry["label"]: entry["measures"][measure]["mean"] for entry in ranking}
    columns = {"Method": list(means), measure: describe_all([entry["measures"][measure] for entry in ranking])}
    for name, other in (("best", ranking[0]["label"]), ("base", BASE)):
        columns[f"Against the {name}"] = [
            describe_gap(entry[f"against_{name}"], means[entry["label"]], means[other], intervals=False)
            for entry in ranking
        ]
    for name in EXTRA_COLUMNS:
        if name in ranking[0]["measures"] and name != measure:
            columns[name] = describe_all([entry["measures"][name] for entry in ranking], intervals=False)
    return [list(columns), *map(list, zip(*columns.values(), strict=True))]


def verdict(comparison: dict[str, Any]) -> str:
    measure, ranking = comparison["rank_by"], comparison["ranking"]
    if (best := ranking[0]["measures"][measure]["mean"]) is None:
        return f"No row has a `{measure}`, so there is no ranking."
    leaders = sorted(entry["label"] for entry in ranking if are_tied(entry["measures"][measure]["mean"], best))
    methods, others = (
        [label for label in leaders if label != BASE],
        [entry for entry in ranking if entry["label"] not in leaders],
    )
    if BASE not in leaders:
        verb = "tie for the lead" if len(methods) > 1 else "leads"
        words = f"{_listed(methods)} {verb} on {measure}"
    elif methods:
        verb = "tie" if len(methods) > 1 else "ties"
        words = f"No method beat the base on {measure}: {_listed(methods)} {verb} with it"
    else:
        words = f"No method beat the base on {measure}"
    if close := [entry["label"] for entry in others if entry["against_best"]["within_noise"]]:
        words += f", and the gap to {_listed(close)} is within noise"
    elif others:
        words += f", and every {'other gap' if len(leaders) > 1 else 'gap'} is beyond noise"
    one_seed = " With one seed, the noise of training is not counted." if len(comparison["seeds"]) == 1 else ""
    return f"{words}.{one_seed}"


def _listed(labels: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(labels[:-1]), labels[-1]]))


def _by_row(runs: Runs, name: str) -> list[float | None]:
    return [mean_of_known(values) for values in zip(*(column(rows, name) for rows in runs), strict=True)]
