"""The geometry of a report's charts. The page's template draws them."""

import math
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from trl_ext.evaluation.diagnosis import Lines, series
from trl_ext.sequences import batched

LEFT, RIGHT, TOP, BOTTOM = 48, 350, 8, 176
MOST_POINTS = 200
CURVES = (
    *("loss", "eval_loss", "reward", "eval_reward", "eval_win_rate", "rewards/accuracies", "accuracy"),
    *("rewards/margins", "logps/chosen", "logps/rejected", "mean_token_accuracy", "completions/mean_length", "kl"),
    *("entropy", "grad_norm"),
)


@dataclass(frozen=True)
class Axis:
    """Runs from `start` to `end` on the page."""

    low: float
    high: float
    start: float
    end: float

    @classmethod
    def over(cls, values: list[float], start: float, end: float) -> "Axis":
        low, high = min(values), max(values)
        margin = 0 if high - low > 1e-9 * abs(high) else abs(low) / 10 or 1
        return cls(low - margin, high + margin, start, end)

    def place(self, value: float) -> float:
        return round(self.start + (value - self.low) / (self.high - self.low) * (self.end - self.start), 1)

    def ticks(self, least_step: float = 0) -> list[tuple[float, str]]:
        rough = max(least_step, (self.high - self.low) / 5)
        step = next(it for factor in (1, 2, 5, 10) if (it := factor * 10 ** math.floor(math.log10(rough))) >= rough)
        values = (number * step for number in range(math.ceil(self.low / step), math.floor(self.high / step) + 1))
        return [(self.place(value), f"{value:.5g}") for value in values]


def curves(runs: list[Lines]) -> list[dict[str, Any]]:
    """A chart for each metric that any run has, with a line for each such run."""
    charts = []
    for key in CURVES:
        lines = {number: _thinned(points) for number, lines in enumerate(runs) if (points := series(lines, key))}
        if every := [point for line in lines.values() for point in line]:
            x, y = Axis.over([it[0] for it in every], LEFT, RIGHT), Axis.over([it[1] for it in every], BOTTOM, TOP)
            drawn = {n: " ".join(f"{x.place(a)},{y.place(b)}" for a, b in line[:1] + line) for n, line in lines.items()}
            charts.append({"title": key, "x": x.ticks(least_step=1), "y": y.ticks(), "lines": drawn})
    return charts


def intervals(figures: dict[str, dict[str, Any]]) -> dict[str, Any] | None:
    """Means with their intervals, one below the other."""
    ends = {label: [it["low"], it["mean"], it["high"]] for label, it in figures.items() if it["low"] is not None}
    if not ends:
        return None
    axis = Axis.over([value for three in ends.values() for value in three], 20 + 7 * max(map(len, ends)), 620)
    return {"x": axis.ticks(), "bars": {label: list(map(axis.place, three)) for label, three in ends.items()}}


def _thinned(points: list[tuple[int, float]]) -> list[tuple[float, float]]:
    parts = batched(points, math.ceil(len(points) / MOST_POINTS))
    return [(part[-1][0], fmean(value for _, value in part)) for part in parts]
