"""Losses on pairs that compare the policy with a reference, one pair at a time.

In the formulas, `c` and `r` are the chosen and rejected answers' log-ratios of policy to reference, `h = c - r`,
`z = beta h`, `sig` is the sigmoid, `nl(x) = -log sig(x)` and `e` is `label_smoothing`.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from trl_ext.objectives.pairs import Answers, Pairs
from trl_ext.objectives.primitives import capped_exp, logistic, power_transform
from trl_ext.objectives.reference_free import sft


def dpo(pairs: Pairs, beta: float = 0.1, label_smoothing: float = 0.0) -> Tensor:
    """`(1 - e) nl(z) + e nl(-z)`. Rafailov 2023, arXiv 2305.18290."""
    return logistic(beta * pairs.margin, label_smoothing)


def cdpo(pairs: Pairs, beta: float = 0.1, label_smoothing: float = 0.1) -> Tensor:
    """`dpo`, with smoothing on by default. Mitchell 2023."""
    return dpo(pairs, beta, label_smoothing)


def robust_dpo(pairs: Pairs, beta: float = 0.1, label_smoothing: float = 0.1) -> Tensor:
    """`((1 - e) nl(z) - e nl(-z)) / (1 - 2e)`. Chowdhury 2024, arXiv 2403.00409."""
    z, e = beta * pairs.margin, label_smoothing
    return ((1 - e) * logistic(z) - e * logistic(-z)) / (1 - 2 * e)


def udpo(pairs: Pairs, beta: float = 0.1, label_smoothing: float = 0.0) -> Tensor:
    """`-(1 + sqrt a) / (1 - sqrt a) log(sig(z) + a sig(-z))`, with `a = e / (1 - e)`. arXiv 2607.03248."""
    z, a = beta * pairs.margin, label_smoothing / (1 - label_smoothing)
    likelihood = torch.logaddexp(F.logsigmoid(z), F.logsigmoid(-z) + math.log(a)) if a else F.logsigmoid(z)
    return -(1 + a**0.5) / (1 - a**0.5) * likelihood


def sigmoid_norm(pairs: Pairs, beta: float = 0.1) -> Tensor:
    """`dpo` on each answer's log-ratio per token, as in TRL."""
    return logistic(beta * pairs.margin_per_token)


def ipo(pairs: Pairs, beta: float = 0.1, length_normalize: bool = True) -> Tensor:
    """`(h - 1 / (2 beta))^2`, by default with log-ratios per token. Azar 2023, arXiv 2310.12036."""
    return ((pairs.margin_per_token if length_normalize else pairs.margin) - 1 / (2 * beta)) ** 2


def hinge(pairs: Pairs, beta: float = 0.1) -> Tensor:
    """`relu(1 - z)`. Zhao 2023, arXiv 2305.10425."""
    return F.relu(1 - beta * pairs.margin)


GPO_LOSSES: dict[str, Callable[[Tensor], Tensor]] = {
    "logistic": logistic,
    "exponential": lambda z: capped_exp(-z),
    "truncated_quadratic": lambda z: F.relu(1 - z) ** 2,
    "savage": lambda z: torch.sigmoid(-z) ** 2,
}


def gpo(pairs: Pairs, beta: float = 0.1, loss: str = "exponential") -> Tensor:
    """`nl(z)`, `exp(-z)`, `relu(1 - z)^2` or `sig(-z)^2`. Tang 2024, arXiv 2402.05749."""
    return GPO_LOSSES[loss](beta * pairs.margin)


def exo(pairs: Pairs, beta: float = 0.1, label_smoothing: float = 1e-3) -> Tensor:
    """The KL divergence from `(sig(z), sig(-z))` to `(1 - e, e)`. Ji 2024, arXiv 2402.00856."""
    z, e = beta * pairs.margin, label_smoothing
    return z.sigmoid() * (F.logsigmoid(z) - math.log1p(-e)) + (-z).sigmoid() * (F.logsigmoid(-z) - math.log(e))


def nca(pairs: Pairs, beta: float = 0.1) -> Tensor:
    """`nl(beta c) + (nl(-beta c) + nl(-beta r)) / 2`. Chen 2024, arXiv 2402.05369."""
    chosen, rejected = beta * pairs.chosen.log_ratio, beta * pairs.rejected.log_ratio
    return logistic(chosen) + (logistic(-chosen) + logistic(-rejected)) / 2


def bco_pair(pairs: Pairs, beta: float = 0.1) -> Tensor:
    """`nl(beta c) + nl(-beta r)`: `bco` on both answers, with no shift."""
    return logistic(beta * pairs.chosen.log_ratio) + logistic(-beta * pairs.rejected.log_ratio)


def discopop(pairs: Pairs, beta: float = 0.1, tau: float = 0.05) -> Tensor:
    """`(1 - w) nl(z) + w exp(-z)`, with `w = sig(z / tau)`. Lu 2024, arXiv 2406.08414."""
    z = beta * pairs.margin
    weight = torch.sigmoid(z / tau)
    return (1 - weight) * logistic(z) + weight * capped_exp(-z)


def apo_zero(pairs: Pairs, beta: float = 0.1) -> Tensor:
    """`sig(-beta c) + sig(beta r)`. D'Oosterlinck 2024, arXiv 2408.06266."""
    return torch.sigmoid(-beta * pairs.chosen.log_ratio) + torch.sigmoid(beta * pairs.rejected.log_ratio)


def apo_down(pairs: Pairs, beta: float = 0.1) -> Tensor:
    """`sig(beta c) + sig(-z)`. D'Oosterlinck 2024, arXiv 2408.06266."""
    return torch.sigmoid(beta * pairs.chosen.log_ratio) + torch.sigmoid(-beta * pairs.margin)


def sppo(
    pairs: Pairs, beta: float = 0.1, chosen_prob: Tensor | float = 1.0, rejected_prob: Tensor | float = 0.0
) -> Tensor:
    """`(c - (Pc - 1/2) / beta)^2 + (r - (Pr - 1/2) / beta)^2`, with win probabilities P. Wu 2024, arXiv 2405.00675."""
    chosen = pairs.chosen.log_ratio - (chosen_prob - 0.5) / beta
    return chosen**2 + (pairs.rejected.log_ratio - (rejected_prob - 0.5) / beta) ** 2


def r_dpo(pairs: Pairs, beta: float = 0.1, alpha: float = 0.02) -> Tensor:
    """`nl(z + alpha (chosen length - rejected length))`. Park 2024, arXiv 2403.19159."""
    return logistic(beta * pairs.margin + alpha * (pairs.chosen.length - pairs.rejected.length))


def dpop(pairs: Pairs, beta: float = 0.1, penalty_weight: float = 50.0) -> Tensor:
    """`nl(beta (h - penalty_weight relu(-c)))`. Pal 2024, arXiv 2402.13228."""
    return logistic(beta * (pairs.margin - penalty_weight * F.relu(-pairs.chosen.log_ratio)))


def dpo_nll(pairs: Pairs, beta: float = 0.1, nll_weight: float = 1.0, nll_reduction: str = "sequence") -> Tensor:
    """`nl(z)` plus the chosen answer's NLL, averaged per answer or over the step. Pang 2024, arXiv 2404.19733."""
    return dpo(pairs, beta) + nll_weight * (-pairs.chosen.mean_logp if nll_reduction == "sequence" else sft(pairs))


def sampo(pairs: Pairs, chosen_keep: Tensor, rejected_keep: Tensor, beta: float = 0.1) -> Tensor:
    """`dpo` on the kept tokens: as many of each answer as the shorter has. Lu 2024, arXiv 2406.10957."""
    return dpo(Pairs(replace(pairs.chosen, mask=chosen_keep), replace(pairs.rejected, mask=rejected_keep)), beta)


def cal_dpo(pairs: Pairs, beta: float = 0.1, cal_weight: float = 0.5) -> Tensor:
    """`nl(h) + cal_weight ((c - 1 / (2 beta))^2 + (r + 1 / (2 beta))^2)`. Xiao 2024, arXiv 2412.14516."""
    return logistic(pairs.margin) + cal_weight * sppo(pairs, beta)


def odpo(
    pairs: Pairs,
    beta: float = 0.1,
    alpha: float = 1.0,
    offset: float = 1.0,
    chosen_score: Tensor | None = None,
    rejected_score: Tensor | None = None,
) -> Tensor:
    """`nl(z - alpha log(score gap))`, or `nl(z - offset)` without scores. Amini 2024, arXiv 2402.10571."""
    if chosen_score is None or rejected_score is None:
        return logistic(beta * pairs.margin - offset)
    return logistic(beta * pairs.margin - alpha * (chosen_score - rejected_score).log())


def on_policy_weight(pairs: Pairs) -> Tensor:
    """How likely the policy is to write both answers, against its own spread. It has no gradient."""

    def alignment(side: Answers) -> Tensor:
        assert side.log_sum_sq is not None
        return side.total(side.per_token_logps - side.log_sum_sq) / side.length

    return (alignment(pairs.chosen) + alignment(pairs.rejected)).detach().exp()


def wpo(pairs: Pairs, beta: float = 0.1, max_weight: float | None = 1.0, label_smoothing: float = 0.0) -> Tensor:
    """`dpo` times `min(on_policy_weight, max_weight)`. Zhou 2024, arXiv 2406.11827."""
    return on_policy_weight(pairs).clamp(max=max_weight or math.inf) * dpo(pairs, beta, label_smoothing)


# The derivative of each divergence's generator at `exp(x)`, shifted to be 0 at 0.
DIVERGENCES: dict[str, Callable[[Tensor, float], Tensor]] = {
    "reverse_kl": lambda x, alpha: x,
    "forward_kl": lambda x, alpha: power_transform(x, 1),
    "js": lambda x, alpha: math.log(2) + F.logsigmoid(x),
    "alpha": power_transform,
}


def f_dpo(pairs: Pairs, beta: float = 0.1, divergence: str = "reverse_kl", alpha: float = 0.5) -> Tensor:
    """`nl(beta (f(c) - f(r)))`, with `f` from `DIVERGENCES`. Wang 2023, arXiv 2309.16240."""
    return dpo(pairs.with_both(divergence=lambda x: DIVERGENCES[divergence](x, alpha)), beta)


def dpo_shift(pairs: Pairs, beta: float = 0.1, shift: float = 0.95) -> Tensor:
    """`nl(beta (c - shift r))`. Yang 2025, arXiv 2502.07599."""
    return logistic(beta * (pairs.chosen.log_ratio - shift * pairs.rejected.log_ratio))


def h_dpo(pairs: Pairs, beta: float = 0.1, alpha: float = 0.9) -> Tensor:
    """`dpo` with the policy's log-probabilities scaled by `alpha`. Omura 2024, arXiv 2411.07595."""
    chosen, rejected = pairs.chosen, pairs.rejected
    return logistic(beta * (alpha * (chosen.logp - rejected.logp) - (chosen.ref_logp - rejected.ref_logp)))


def minor_dpo(pairs: Pairs, beta: float = 0.1) -> Tensor:
    """`nl(beta (c - relu(r)))`. Xie 2024, arXiv 2408.09834."""
    return logistic(beta * (pairs.chosen.log_ratio - F.relu(pairs.rejected.log_ratio)))


def c2_dpo(pairs: Pairs, beta: float = 0.1, penalty_weight: float = 2e-4) -> Tensor:
    """`nl(z) + penalty_weight (c + r)^2`. Asadi 2025, arXiv 2502.17507."""
    return dpo(pairs, beta) + penalty_weight * (pairs.chosen.log_ratio + pairs.rejected.log_ratio) ** 2


def bpo(pairs: Pairs, beta: float = 0.1, alpha: float = 0.3) -> Tensor:
    """`nl(beta min(c, -alpha r))`. Sun 2025, arXiv 2506.03557."""
    return logistic(beta * torch.minimum(pairs.chosen.log_ratio, -alpha * pairs.rejected.log_ratio))


def chi_po(pairs: Pairs, beta: float = 0.1, clip: float | None = None) -> Tensor:
    """`nl(beta (exp(c) + c - exp(r) - r))`, with the argument held within `clip`. Huang 2024, arXiv 2407.13399."""
    logits = beta * pairs.with_both(divergence=lambda x: capped_exp(x) + x).margin
    return logistic(logits if clip is None else logits.clamp(-clip, clip))


def focalpo(pairs: Pairs, beta: float = 0.1, gamma: float = 0.05, detach_weight: bool = False) -> Tensor:
    """`sig(z)^gamma nl(z)`. Liu 2025, arXiv 2501.06645."""
    losses = dpo(pairs, beta)
    return torch.exp(-gamma * (losses.detach() if detach_weight else losses)) * losses
