"""Losses on single answers, each labelled desirable or not. `x` is an answer's log-ratio of policy to reference."""

import torch
from torch import Tensor

from trl_ext.objectives.pairs import Answers, Running
from trl_ext.objectives.primitives import logistic


def kto(
    answers: Answers,
    desirable: Tensor,
    kl_log_ratios: Tensor | None = None,
    beta: float = 0.1,
    desirable_weight: float = 1.0,
    undesirable_weight: float = 1.0,
) -> Tensor:
    """`sigmoid(beta (k - x))` if desirable, else `sigmoid(beta (x - k))`. Ethayarajh 2024, arXiv 2402.01306.

    `k` is the mean of `kl_log_ratios`, those of answers joined to other prompts, at least 0 and with no gradient.
    """
    logits = beta * (answers.log_ratio - (0 if kl_log_ratios is None else kl_estimate(kl_log_ratios)))
    return torch.where(desirable, desirable_weight * torch.sigmoid(-logits), undesirable_weight * torch.sigmoid(logits))


def kl_estimate(log_ratios: Tensor) -> Tensor:
    return log_ratios.detach().mean().clamp(min=0)


def bco(answers: Answers, desirable: Tensor, state: Running | None = None, beta: float = 0.1) -> Tensor:
    """The cross-entropy of the label, with `beta x` less its running mean as the logit. Jung 2024, arXiv 2404.04656."""
    rewards = beta * answers.log_ratio
    logits = rewards - (0.0 if state is None else state.average_in(rewards.mean()))
    return logistic(torch.where(desirable, logits, -logits))
