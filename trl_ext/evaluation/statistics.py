"""Means with 95% intervals, and whether two differ by more than chance. The row is the unit of sampling."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

Z, ALPHA, RESAMPLES = 1.959964, 0.05, 4000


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
    flips = RESAMPLES * comparisons
    as_far = sum(abs(known @ rng.choice((-1, 1), len(known))) >= abs(known.sum()) * (1 - 1e-9) for _ in range(flips))
    p_value = float(as_far + 1) / (flips + 1)
    return estimate(gaps) | {"p_value": p_value, "within_noise": p_value > ALPHA / comparisons}


def pass_at(k: int, passed: int, samples: int) -> float:
    """The chance that any of `k` samples passes, without bias (Chen 2021, 2107.03374)."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def mean_of_known(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) / len(known) if known else None
