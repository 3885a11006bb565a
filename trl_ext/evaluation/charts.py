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
    """Maps values from `low` to `high` onto page coordinates from `start` to `end`."""

    low: float
    high: float
    start: float
    end: float

    @classmethod
    def over(cls, values: list[float], start: float, end: float) -> "Axis":
        low, high = min(values), max(values)
        has_range = high - low > 1e-9 * abs(high)
        margin = 0 if has_range else (abs(low) / 10 or 1)
        return cls(low - margin, high + margin, start, end)

    def place(self, value: float) -> float:
        return round(self.start + (value - self.low) / (self.high - self.low) * (self.end - self.start), 1)

    def ticks(self, least_step: float = 0) -> list[tuple[float, str]]:
        rough = max(least_step, (self.high - self.low) / 5)
        magnitude = 10 ** math.floor(math.log10(rough))
        step = next(factor * magnitude for factor in (1, 2, 5, 10) if factor * magnitude >= rough)
        values = (number * step for number in range(math.ceil(self.low / step), math.floor(self.high / step) + 1))
        return [(self.place(value), f"{value:.5g}") for value in values]


def curves(runs: list[Lines]) -> list[dict[str, Any]]:
    """A chart for each metric that any run has, with a line for each such run."""
    charts = []
    for key in CURVES:
        lines = {number: _downsampled(points) for number, run in enumerate(runs) if (points := series(run, key))}
        if not lines:
            continue
        x = Axis.over([step for line in lines.values() for step, _ in line], LEFT, RIGHT)
        y = Axis.over([value for line in lines.values() for _, value in line], BOTTOM, TOP)
        # The first point is repeated, so that a line of one point is still drawn.
        drawn = {
            number: " ".join(f"{x.place(step)},{y.place(value)}" for step, value in [line[0], *line])
            for number, line in lines.items()
        }
        charts.append({"title": key, "x": x.ticks(least_step=1), "y": y.ticks(), "lines": drawn})
    return charts


def intervals(figures: dict[str, dict[str, Any]]) -> dict[str, Any] | None:
    """Means with their intervals, one below the other."""
    ends = {
        label: [figure["low"], figure["mean"], figure["high"]]
        for label, figure in figures.items()
        if figure["low"] is not None
    }
    if not ends:
        return None
    axis = Axis.over([value for values in ends.values() for value in values], 20 + 7 * max(map(len, ends)), 620)
    return {"x": axis.ticks(), "bars": {label: list(map(axis.place, values)) for label, values in ends.items()}}


def _downsampled(points: list[tuple[int, float]]) -> list[tuple[float, float]]:
    parts = batched(points, math.ceil(len(points) / MOST_POINTS))
    return [(part[-1][0], fmean(value for _, value in part)) for part in parts]
