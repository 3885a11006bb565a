"""Losses in which a pair's value depends on the others, so that they must be given a whole step.

The notation is that of `preference`. As there, the loss is the mean of the values returned.
"""

import math

import torch
from torch import Tensor

from trl_ext.objectives.pairs import Pairs, Running
from trl_ext.objectives.preference import dpo
from trl_ext.objectives.primitives import logistic


def aot(pairs: Pairs, beta: float = 0.1, label_smoothing: float = 0.0) -> Tensor:
    """`dpo` on the policy's and the reference's margins, each sorted. Melnyk 2024, arXiv 2406.05882."""
    policy, reference = pairs.chosen.logp - pairs.rejected.logp, pairs.chosen.ref_logp - pairs.rejected.ref_logp
    return logistic(beta * (policy.sort().values - reference.sort().values), label_smoothing)


def aot_unpaired(pairs: Pairs, beta: float = 0.1, label_smoothing: float = 0.0) -> Tensor:
    """`dpo` on `c` and `r`, each sorted. Melnyk 2024, arXiv 2406.05882."""
    return logistic(
        beta * (pairs.chosen.log_ratio.sort().values - pairs.rejected.log_ratio.sort().values), label_smoothing
    )


def dr_dpo(pairs: Pairs, beta: float = 0.1, beta_prime: float = 1.0) -> Tensor:
    """`-beta_prime log mean(exp(-nl(z) / beta_prime))`. Wu 2024, arXiv 2407.07880."""
    losses = dpo(pairs, beta)
    return (-beta_prime * (torch.logsumexp(-losses / beta_prime, 0) - math.log(len(losses)))).expand_as(losses)


def beta_dpo(
    pairs: Pairs,
    state: Running,
    beta: float = 0.1,
    alpha: float = 0.6,
    filter_ratio: float = 0.2,
    momentum: float = 0.9,
    keep: Tensor | None = None,
    generator: torch.Generator | None = None,
) -> Tensor:
    """`dpo` on pairs drawn near the running mean of `h`, with `beta (1 + alpha (their mean - that mean))`.

    Wu 2024, arXiv 2407.08639. `keep` stands in for the draw, and `generator` must be on the CPU.
    """
    margin = pairs.margin
    distance = state.standardise(margin, momentum)
    if keep is None:
        # Gumbel noise on log-weights draws without replacement, even where the weights would underflow.
        noise = -torch.empty(len(margin)).exponential_(generator=generator).log().to(margin)
        drawn = (noise - distance**2 / 2).topk(max(1, math.floor(len(margin) * (1 - filter_ratio)))).indices
        keep = torch.zeros_like(margin).index_fill(0, drawn, 1)
    kept_mean = (margin.detach() * keep).sum() / keep.sum()
    step_beta = (beta * (1 + alpha * (kept_mean - state.mean))).clamp(min=1e-3)
    return logistic(step_beta * margin) * keep / keep.mean()


def alpha_dpo(
    pairs: Pairs, state: Running, beta: float = 2.0, gamma: float = 0.5, alpha: float = 0.05, momentum: float = 0.9
) -> Tensor:
    """SimPO, less `alpha` times the standardised margin per token over the reference. Wu 2024, arXiv 2410.10148."""
    return logistic(
        beta * (pairs.mean_logp_margin - alpha * state.standardise(pairs.margin_per_token, momentum)) - gamma
    )
