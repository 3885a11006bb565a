"""Means with 95% intervals, and whether two differ by more than chance. The prompt is the unit of sampling."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

ALPHA = 0.05
Z = 1.959964  # the normal quantile at 1 - ALPHA / 2
RESAMPLES = 4000
CORPUS_RESAMPLES = 1000  # for a score that must be computed again from each
BLOCK = 100  # sign flips that are drawn at once, to bound memory


def estimate(values: Sequence[float | None], is_share: bool = False) -> dict[str, Any]:
    """The mean of the known values, with a 95% interval.

    Values from 0 to 1 get Wilson's interval, which also holds near 0 and 1. Others get the bootstrap's.
    """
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
    """The mean of the paired differences, with a sign-flip test that is Bonferroni-corrected for `comparisons`."""
    gaps = [None if a is None or b is None else a - b for a, b in zip(first, second, strict=True)]
    known, rng = np.array([gap for gap in gaps if gap]), np.random.default_rng(0)
    blocks = max(RESAMPLES, 200 * comparisons) // BLOCK
    sums = np.concatenate([rng.choice((-1.0, 1.0), (BLOCK, len(known))) @ known for _ in range(blocks)])
    flips, as_extreme = len(sums), (abs(sums) >= abs(known.sum()) * (1 - 1e-9)).sum()
    p_value = float(as_extreme + 1) / (flips + 1)
    return estimate(gaps) | {"p_value": p_value, "within_noise": p_value > ALPHA / comparisons}


def estimate_of(score: Callable[[list[Any]], float], items: Sequence[Any]) -> dict[str, Any]:
    """A score of all items together, such as a perplexity, with the bootstrap's 95% interval."""
    result = {"mean": float(score(list(items))), "low": None, "high": None, "rows": len(items), "missing": 0}
    if len(items) > 1:
        draws = np.random.default_rng(0).integers(len(items), size=(CORPUS_RESAMPLES, len(items)))
        scores = [score([items[index] for index in draw.tolist()]) for draw in draws]
        result["low"], result["high"] = np.quantile(scores, [ALPHA / 2, 1 - ALPHA / 2]).tolist()
    return result


def difference_of(
    score: Callable[[list[Any]], float], first: Sequence[Any], second: Sequence[Any], comparisons: int = 1
) -> dict[str, Any]:
    """Like `difference`, for a score of all items together. The test swaps the sides of random pairs."""

    def gap(pairs: list[tuple[Any, Any]]) -> float:
        return score([pair[0] for pair in pairs]) - score([pair[1] for pair in pairs])

    pairs, rng = list(zip(first, second, strict=True)), np.random.default_rng(0)
    result, flips, as_extreme = estimate_of(gap, pairs), max(CORPUS_RESAMPLES, 50 * comparisons), 0
    for _ in range(flips):
        swaps = rng.integers(2, size=len(pairs)).tolist()
        swapped = [pair[::-1] if swap else pair for pair, swap in zip(pairs, swaps, strict=True)]
        as_extreme += not abs(gap(swapped)) < abs(result["mean"]) * (1 - 1e-9)  # so that NaN proves nothing
    p_value = (as_extreme + 1) / (flips + 1)
    return result | {"p_value": p_value, "within_noise": p_value > ALPHA / comparisons}


def seed_margin(groups: list[list[float]]) -> float:
    """Half of Welch's interval for the gap between groups of runs. Few seeds make it wide."""
    parts = [(float(np.var(group, ddof=1)) / len(group), len(group) - 1) for group in groups if len(group) > 1]
    if not (total := sum(variance for variance, _ in parts)):
        return 0.0
    df = int(1e-9 + total**2 / sum(variance**2 / count for variance, count in parts))
    # Student's t quantile at 0.975: tabulated for 1 and 2 degrees of freedom, and from 3 on its Cornish-Fisher
    # expansion around the normal quantile, in powers of 1 / df.
    t = {1: 12.706, 2: 4.303}.get(df, Z + 2.372 / df + 2.822 / df**2 + 2.556 / df**3)
    return t * math.sqrt(total)


def pass_at(k: int, passed: int, samples: int) -> float:
    """The chance that any of `k` samples passes, without bias (Chen 2021, 2107.03374)."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def mean_of_known(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) / len(known) if known else None
