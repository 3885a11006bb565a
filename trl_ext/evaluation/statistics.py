"""Means with 95% intervals, and whether two differ by more than chance. The prompt is the unit of sampling."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

Z, ALPHA, RESAMPLES, BLOCK = 1.959964, 0.05, 4000, 100


def estimate(values: Sequence[float | None], is_share: bool = False) -> dict[str, Any]:
    """Wilson's interval for values from 0 to 1, which holds at the ends too, and the bootstrap's for others."""
    known = np.array([value for value in values if value is not None], dtype=float)
    count, result = len(known), dict.fromkeys(("mean", "low", "high"))
    if count:
        result["mean"] = mean = float(known.mean())
        if is_share:
            half = Z * math.sqrt(mean * (1 - mean) / count + (Z / count / 2) ** 2)
            ends = ((mean + Z**2 / count / 2 + side * half) / (1 + Z**2 / count) for side in (-1, 1))
            result["low"], result["high"] = (min(1.0, max(0.0, end)) for end in ends)
        elif count > 1:
            rng = np.random.default_rng(0)
            means = [known[rng.integers(count, size=count)].mean() for _ in range(RESAMPLES)]
            result["low"], result["high"] = np.quantile(means, [ALPHA / 2, 1 - ALPHA / 2]).tolist()
    return result | {"rows": count, "missing": len(values) - count}


def difference(first: Sequence[float | None], second: Sequence[float | None], comparisons: int = 1) -> dict[str, Any]:
    """Row by row, with a sign-flip test. With more `comparisons`, chance has more tries, and the bar is higher."""
    gaps = [None if a is None or b is None else a - b for a, b in zip(first, second, strict=True)]
    known, rng = np.array([gap for gap in gaps if gap]), np.random.default_rng(0)
    blocks = max(RESAMPLES, 200 * comparisons) // BLOCK
    sums = np.concatenate([rng.choice((-1.0, 1.0), (BLOCK, len(known))) @ known for _ in range(blocks)])
    flips, as_far = len(sums), (abs(sums) >= abs(known.sum()) * (1 - 1e-9)).sum()
    p_value = float(as_far + 1) / (flips + 1)
    return estimate(gaps) | {"p_value": p_value, "within_noise": p_value > ALPHA / comparisons}


def seed_margin(groups: list[list[float]]) -> float:
    """Half of Welch's interval for the gap between groups of runs. Few seeds make it wide."""
    parts = [(float(np.var(it, ddof=1)) / len(it), len(it) - 1) for it in groups if len(it) > 1]
    if not (total := sum(variance for variance, _ in parts)):
        return 0.0
    freedom = int(1e-9 + total**2 / sum(variance**2 / count for variance, count in parts))
    t = {1: 12.706, 2: 4.303}.get(freedom, Z + 2.372 / freedom + 2.822 / freedom**2 + 2.556 / freedom**3)
    return t * math.sqrt(total)


def pass_at(k: int, passed: int, samples: int) -> float:
    """The chance that any of `k` samples passes, without bias (Chen 2021, 2107.03374)."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def mean_of_known(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) / len(known) if known else None
