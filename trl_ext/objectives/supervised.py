"""Losses on the tokens of demonstrations."""

from torch import Tensor


def nll(logps: Tensor) -> Tensor:
    """`-log p`."""
    return -logps


def dft(logps: Tensor) -> Tensor:
    """Dynamic fine-tuning: `-p log p`, with no gradient through the first `p`."""
    return -logps * logps.detach().exp()
