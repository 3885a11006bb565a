"""Small functions that several losses share."""

import torch.nn.functional as F
from torch import Tensor

LARGEST_EXPONENT = 20


def logistic(logits: Tensor, label_smoothing: float = 0.0) -> Tensor:
    """`-log sigmoid(logits)`, with the label flipped at the rate `label_smoothing`."""
    return -(1 - label_smoothing) * F.logsigmoid(logits) - label_smoothing * F.logsigmoid(-logits)


def capped_exp(values: Tensor) -> Tensor:
    return values.clamp(max=LARGEST_EXPONENT).exp()


def power_transform(values: Tensor, alpha: float) -> Tensor:
    """`(1 - exp(-alpha x)) / alpha`, which tends to `x` as `alpha` tends to 0."""
    return -(-alpha * values).clamp(max=LARGEST_EXPONENT).expm1() / alpha if alpha else values
