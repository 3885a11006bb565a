"""Losses against a teacher's distribution over the next token."""

import math

import torch
from torch import Tensor

DIVERGENCES = ("forward_kl", "reverse_kl", "js")


def teacher_divergence(
    student_logits: Tensor,
    teacher_logits: Tensor,
    divergence: str = "forward_kl",
    temperature: float = 2.0,
    js_weight: float = 0.5,
) -> Tensor:
    """One value for each position, between the softmaxes `s` and `t` of the logits over `temperature`.

    `forward_kl` is `KL(t || s)` and `reverse_kl` is `KL(s || t)`. With `w = js_weight` and `m = w t + (1 - w) s`,
    `js` is `w KL(t || m) + (1 - w) KL(s || m)`. Agarwal 2023, arXiv 2306.13649.
    """
    student, teacher = (student_logits / temperature).log_softmax(-1), (teacher_logits / temperature).log_softmax(-1)
    if divergence == "forward_kl":
        return _kl(teacher, student)
    if divergence == "reverse_kl":
        return _kl(student, teacher)
    if divergence != "js":
        raise ValueError(f"`divergence` must be one of {', '.join(DIVERGENCES)}, not {divergence!r}.")
    mixture = torch.logaddexp(teacher + math.log(js_weight), student + math.log1p(-js_weight))
    return js_weight * _kl(teacher, mixture) + (1 - js_weight) * _kl(student, mixture)


def kd(logps: Tensor, divergences: Tensor, alpha: float = 0.5, temperature: float = 2.0) -> Tensor:
    """`-alpha log p + (1 - alpha) temperature^2 divergence`, for each token. Hinton 2015, arXiv 1503.02531."""
    return -alpha * logps + (1 - alpha) * temperature**2 * divergences


def _kl(first_logps: Tensor, second_logps: Tensor) -> Tensor:
    return (first_logps.exp() * (first_logps - second_logps)).sum(-1)
