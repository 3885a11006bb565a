"""Losses on pairs."""

import torch.nn.functional as F
from torch import Tensor

from trl_ext.objectives.pairs import Pairs


def dpo(pairs: Pairs, beta: float = 0.1, label_smoothing: float = 0.0) -> Tensor:
    """`-log sigmoid(beta * margin)`, with the label flipped at the rate `label_smoothing`.

    Rafailov et al. 2023, arXiv 2305.18290.
    """
    logits = beta * pairs.margin
    return -(1 - label_smoothing) * F.logsigmoid(logits) - label_smoothing * F.logsigmoid(-logits)
