"""Losses on pairs that need no reference model.

In the formulas, `a` and `b` are the chosen and rejected answers' mean log-probabilities per token,
and `nl(x) = -log sigmoid(x)`.
"""

import torch.nn.functional as F
from torch import Tensor

from trl_ext.objectives.pairs import Pairs
from trl_ext.objectives.primitives import logistic, power_transform


def sft(pairs: Pairs) -> Tensor:
    """Each chosen answer's part in the mean NLL over all chosen tokens of the step."""
    return -pairs.chosen.total(pairs.chosen.per_token_logps) / (pairs.mean_chosen_length or pairs.chosen.length.mean())


def orpo(pairs: Pairs, beta: float = 0.1) -> Tensor:
    """`sft + beta nl(o(a) - o(b))`, with the log-odds `o(x) = x - log(1 - exp(x))`. Hong 2024, arXiv 2403.07691."""
    chosen, rejected = (
        x - (-x.clamp(max=-1e-7).expm1()).log() for x in (pairs.chosen.mean_logp, pairs.rejected.mean_logp)
    )
    return sft(pairs) + beta * logistic(chosen - rejected)


def simpo(pairs: Pairs, beta: float = 2.0, gamma: float = 0.5, label_smoothing: float = 0.0) -> Tensor:
    """`nl(beta (a - b) - gamma)`. Meng 2024, arXiv 2405.14734."""
    return logistic(beta * pairs.mean_logp_margin - gamma, label_smoothing)


def cpo(
    pairs: Pairs, beta: float = 0.1, nll_weight: float = 1.0, loss: str = "sigmoid", label_smoothing: float = 0.0
) -> Tensor:
    """`nl` or a hinge on `beta` times the gap in summed log-probability, plus `sft`. Xu 2024, arXiv 2401.08417."""
    logits = beta * (pairs.chosen.logp - pairs.rejected.logp)
    return (F.relu(1 - logits) if loss == "hinge" else logistic(logits, label_smoothing)) + nll_weight * sft(pairs)


def cpo_simpo(pairs: Pairs, beta: float = 2.0, gamma: float = 0.5, nll_weight: float = 1.0) -> Tensor:
    """`simpo + nll_weight sft`. Xu 2024 and Meng 2024."""
    return simpo(pairs, beta, gamma) + nll_weight * sft(pairs)


def alphapo(pairs: Pairs, beta: float = 2.0, gamma: float = 0.5, alpha: float = 0.25) -> Tensor:
    """`nl(beta (f(a) - f(b)) - gamma)`, with `f(x) = (1 - exp(-alpha x)) / alpha`. Gupta 2025, arXiv 2501.03884."""
    chosen, rejected = (power_transform(side.mean_logp, alpha) for side in (pairs.chosen, pairs.rejected))
    return logistic(beta * (chosen - rejected) - gamma)


def spo(pairs: Pairs, beta: float = 2.0, gamma: float = 0.0, reference_free: bool = True) -> Tensor:
    """`SiLU(-u)`, with `u = beta (a - b) - gamma`, or DPO's margin in place of `a - b`.

    Sun 2025, Findings of EMNLP. Rebuilt from the abstract, and not confirmed against the authors' code.
    """
    return F.silu(gamma - beta * (pairs.mean_logp_margin if reference_free else pairs.margin))
