"""From lm-eval's values for each document to scores with 95% intervals, and their change from the base."""

import math
from collections import defaultdict
from collections.abc import Iterator
from numbers import Real
from statistics import fmean
from typing import Any

import numpy as np

from trl_ext.evaluation.measures import Figure
from trl_ext.evaluation.statistics import difference, difference_of, estimate, estimate_of, mean_of_known

MEANS = ("mean", "nanmean")
# lm-eval's functions of a whole corpus that are cheap enough to compute again on resampled documents.
RESAMPLED = ("perplexity", "weighted_perplexity", "bits_per_byte", "median", "f1_score", "matthews_corrcoef")

Key = tuple[str, str]  # a metric, and the filter that took the answer from the model's text
Values = dict[Key, dict[int, Any]]  # by the document's number


class Results:
    """What lm-eval returns for one model."""

    def __init__(self, results: dict[str, Any]) -> None:
        self.samples, self._scores = results["samples"], results["results"]
        self.values: dict[str, Values] = {task: defaultdict(dict) for task in self.samples}
        for task, samples in self.samples.items():
            for sample in samples:
                for metric in sample["metrics"]:
                    self.values[task][metric, sample["filter"]][sample["doc_id"]] = sample[metric]

    def score(self, name: str, key: Key) -> float | None:
        return _number(self._scores.get(name, {}).get(",".join(key)))


def figures(loaded: dict[str, Any], sides: list[Results]) -> list[Figure]:
    """One for each metric of each group and task. `sides` has the model's results, and then any base's.

    A group's members are marked `is_part`. They are many, so the tests of their changes are Bonferroni-corrected.
    """
    groups = {name: group for name, group in loaded["groups"].items() if group.has_aggregation}
    members = (member for group in groups.values() for member in (*group.get_all_tasks(), *group.get_all_groups()))
    parts = {getattr(member, "task_name", None) or member.name for member in members}
    found = []
    for name in [*groups, *loaded["tasks"]]:
        comparisons = len(parts) if name in parts else 1
        if name in groups:
            own = _of_group(groups[name], sides, comparisons)
        else:
            own = _of_task(loaded["tasks"][name], name, sides, comparisons)
        found += [{"task": name, "is_part": name in parts} | figure for figure in own]
    return found


def _of_task(task: Any, name: str, sides: list[Results], comparisons: int) -> Iterator[Figure]:
    for key in sides[0].values[name]:
        columns, how = _columns(sides, name, key), _aggregation(task, key)
        if how in MEANS:
            figure = _of_means([list(map(_number, column)) for column in columns], comparisons)
        elif how in RESAMPLED and all(value is not None for column in columns for value in column):
            aggregate = task.aggregation()[key[0]]
            figure = estimate_of(aggregate, columns[0])
            if len(columns) > 1:
                change = difference_of(aggregate, columns[0], columns[1], comparisons)
                figure |= {"base": estimate_of(aggregate, columns[1]), "change": change}
        else:
            figure = _without_interval(sides, name, key, len(columns[0]))
        yield _described(key, [task]) | figure


def _of_group(group: Any, sides: list[Results], comparisons: int) -> Iterator[Figure]:
    values = sides[0].values
    for aggregate in group.aggregate_metric_list:
        keys = dict.fromkeys(key for task in group.get_all_tasks() for key in values[task.task_name])
        for key in keys:
            if key[0] != aggregate.metric or sides[0].score(group.name, key) is None:
                continue
            tasks = [task for task in group.get_all_tasks() if key in values[task.task_name]]
            by_task = [_columns(sides, task.task_name, key) for task in tasks]
            figure = _without_interval(sides, group.name, key, sum(len(columns[0]) for columns in by_task))
            if all(_aggregation(task, key) in MEANS for task in tasks):
                numbers = [[list(map(_number, column)) for column in columns] for columns in by_task]
                pooled = _pooled(numbers, aggregate.weight_by_size, comparisons)
                # Where some documents have no score, lm-eval's weights are not those of the documents that do.
                if pooled["mean"] is not None and math.isclose(pooled["mean"], figure["mean"], abs_tol=1e-9):
                    figure = pooled
            yield _described(key, tasks) | figure


def _pooled(by_task: list[list[list[Any]]], by_size: bool, comparisons: int) -> Figure:
    """The documents of all tasks as one sample. Unless `by_size`, they are weighted so that each task counts alike."""
    sides = list(zip(*by_task, strict=True))
    if by_size or any(None in column for side in sides for column in side):
        return _of_means([[value for column in side for value in column] for side in sides], comparisons)
    sizes = np.array([len(column) for column in sides[0]])
    weights = np.repeat(sizes.mean() / sizes, sizes)

    def level(side: Any) -> Figure:
        means = [mean_of_known(column) or 0.0 for column in side]
        values = np.concatenate(side)
        # Centring keeps the gaps between the tasks, which are no matter of chance, out of the interval.
        figure = estimate((fmean(means) + weights * (values - np.repeat(means, sizes))).tolist())
        return figure | {
            end: float(np.clip(figure[end], min(values), max(values))) for end in ("low", "high") if figure[end]
        }

    if len(sides) == 1:
        return level(sides[0])
    ours, theirs = ((weights * np.concatenate(side)).tolist() for side in sides)
    return level(sides[0]) | {"base": level(sides[1]), "change": difference(ours, theirs, comparisons)}


def _of_means(columns: list[list[float | None]], comparisons: int) -> Figure:
    is_share = all(value in (0, 1, None) for column in columns for value in column)
    figure = estimate(columns[0], is_share)
    if len(columns) > 1:
        figure |= {"base": estimate(columns[1], is_share), "change": difference(columns[0], columns[1], comparisons)}
    return figure


def _without_interval(sides: list[Results], name: str, key: Key, rows: int) -> Figure:
    def bare(score: float | None) -> Figure:
        return {"mean": score, "low": None, "high": None, "rows": rows, "missing": 0}

    ours, *others = (side.score(name, key) for side in sides)
    if not others:
        return bare(ours)
    gap = None if ours is None or others[0] is None else ours - others[0]
    return bare(ours) | {"base": bare(others[0]), "change": bare(gap) | {"p_value": None, "within_noise": None}}


def _columns(sides: list[Results], task: str, key: Key) -> list[list[Any]]:
    documents = sorted({document for side in sides for document in side.values[task].get(key, ())})
    return [[side.values[task].get(key, {}).get(document) for document in documents] for side in sides]


def _aggregation(task: Any, key: Key) -> str | None:
    """The name of lm-eval's own function that makes this metric's score, or `None` for one of the task's."""
    if (function := task.aggregation().get(key[0])) is None:
        return "mean"
    return function.__name__ if getattr(function, "__module__", None) == "lm_eval.api.metrics" else None


def _described(key: Key, tasks: list[Any]) -> Figure:
    shots = {task.get_config("num_fewshot") or 0 for task in tasks}
    return {
        "metric": key[0] if key[1] == "none" else f"{key[0]}, {key[1]}",
        "sign": {True: 1, False: -1}.get(tasks[0].higher_is_better().get(key[0]), 0),
        "shots": shots.pop() if len(shots) == 1 else None,
    }


def _number(value: Any) -> float | None:
    return float(value) if isinstance(value, Real | np.bool_) and math.isfinite(value) else None
