"""Corrections for a generator whose log-probabilities differ from the trainer's, as in verl.

In the formulas, `y` is the trainer's log-probability less the generator's.
"""

import math

import torch
from torch import Tensor

from trl_ext.objectives.samples import Samples, clamped, row_mean, row_sum, token_mean

__all__ = ["rollout_rejection", "rollout_weights"]

CRITERIA = tuple(
    f"{scope}_{measure}"
    for scope in ("token", "seq_sum", "seq_mean", "seq_max")
    for measure in ("k1", "k2", "k3")
    if (scope, measure) != ("seq_max", "k1")
)


def rollout_weights(
    samples: Samples,
    level: str = "token",
    mode: str = "truncate",
    low: float | None = None,
    high: float | None = 2.0,
    normalize: bool = False,
) -> Tensor:
    """`exp(y)` of each token or of a whole `sequence`. Outside the bounds it is truncated, or masked to 0."""
    gaps, mask = _gaps(samples), samples.mask
    raw = clamped(gaps if level == "token" else row_sum(gaps, mask)).exp()
    bounded = raw.clamp(low or 0.0, math.inf if high is None else high)
    weights = bounded if mode == "truncate" else raw * (bounded == raw)
    mean = token_mean(weights, mask if level == "token" else mask.any(-1, keepdim=True))
    return (weights / mean if normalize and mean > 1e-8 else weights) * mask


def rollout_rejection(samples: Samples, criterion: str, low: float | None = None, high: float | None = None) -> Tensor:
    """The mask of the tokens to keep, by a `criterion` such as `token_k1` or `seq_mean_k3`.

    k1 is `-y`, and must lie between the logs of the bounds. k2 is `y^2 / 2` and k3 `exp(y) - 1 - y`, up to `high`.
    """
    scope, _, measure = criterion.rpartition("_")
    gaps, mask = _gaps(samples), samples.mask
    values = {"k1": -gaps, "k2": gaps**2 / 2, "k3": gaps.expm1() - gaps}[measure]
    if scope != "token":
        reduce = {"seq_sum": row_sum, "seq_mean": row_mean, "seq_max": lambda x, _: x.amax(-1, keepdim=True)}[scope]
        values = reduce(values, mask)
    values = values.exp() if measure == "k1" else values
    return mask & torch.eq(values, values.clamp(low or -math.inf, math.inf if high is None else high))


def _gaps(samples: Samples) -> Tensor:
    assert samples.rollout_logps is not None
    return clamped(samples.old_logps - samples.rollout_logps).detach()
