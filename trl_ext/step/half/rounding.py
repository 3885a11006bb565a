"""The arithmetic, in plain torch. `fused.py` has the same for CUDA.

bf16 is the upper half of a float32. A weight's `remainder` holds the next 8 bits, and what lies below those is rounded
up or down at random, so that it is right on average. The noise is a hash of a key and the place in the tensor: it has
no state to save, and is the same on every replica.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import xxhash
from torch import Tensor

CPU_SLICE, DEVICE_SLICE = 2**16, 2**24  # values at a time, which bounds the float32 copies
# Those of Wellons' lowbias32, as signed numbers.
FIRST_FACTOR, SECOND_FACTOR = 0x7FEB352D, 0x846CA68B - 2**32


class AdamStep(NamedTuple):
    """One step's constants."""

    kept: float  # of the weight, after its decay
    rate: float  # with the first moment's bias correction
    beta1: float
    beta2: float
    correction: float  # of the second moment's root
    eps: float


def key_from(*numbers: int) -> int:
    return xxhash.xxh32_intdigest(repr(numbers).encode()) >> 1


def join(weight: Tensor, remainder: Tensor) -> Tensor:
    """As float32."""
    bits = weight.float().view(torch.int32) + (remainder.view(torch.int8).int() << 8)
    # A weight that something else has set to 0 would borrow from its sign, and become NaN.
    return torch.where(weight == 0, 0, bits.view(torch.float32))


def widen(weight: Tensor, remainder: Tensor) -> Tensor:
    values = torch.empty_like(weight, dtype=torch.float32)
    for _, (target, *parts) in _slices(values, weight, remainder):
        target.copy_(join(*parts))
    return values


def narrow(values: Tensor, weight: Tensor, remainder: Tensor, key: int) -> None:
    """The opposite of `widen`, in place."""
    for start, (part, upper, lower) in _slices(values, weight, remainder):
        _split(part, upper, lower, _noise(start, part, key))


def add(total: Tensor, addend: Tensor, key: int) -> None:
    for start, (part, more) in _slices(total, addend):
        part.copy_(_rounded(part.float() + more, _noise(start, part, key)))


def adamw(
    weight: Tensor, remainder: Tensor, gradient: Tensor, mean: Tensor, square: Tensor, step: AdamStep, key: int
) -> None:
    """In place, with both moments in bf16. The second moves by a thousandth a step, so it is rounded at random too."""
    for start, (upper, lower, grad, first, second) in _slices(weight, remainder, gradient, mean, square):
        noise, grad = _noise(start, upper, key), grad.float()
        new_first = step.beta1 * first.float() + (1 - step.beta1) * grad
        new_second = step.beta2 * second.float() + (1 - step.beta2) * grad * grad
        change = step.rate * new_first / (new_second.sqrt() / step.correction + step.eps)
        _split(join(upper, lower) * step.kept - change, upper, lower, noise)
        first.copy_(new_first)
        second.copy_(_rounded(new_second, noise))


def _slices(*tensors: Tensor) -> Iterator[tuple[int, list[Tensor]]]:
    size = CPU_SLICE if tensors[0].device.type == "cpu" else DEVICE_SLICE
    for start in range(0, tensors[0].numel(), size):
        yield start, [tensor.view(-1)[start : start + size] for tensor in tensors]


def _noise(start: int, like: Tensor, key: int) -> Tensor:
    """32 bits for each value."""
    bits = torch.arange(start, start + len(like), device=like.device).int() + key
    bits = (bits ^ (bits >> 16 & 0xFFFF)) * FIRST_FACTOR
    bits = (bits ^ (bits >> 15 & 0x1FFFF)) * SECOND_FACTOR
    return bits ^ (bits >> 16 & 0xFFFF)


def _rounded(values: Tensor, noise: Tensor) -> Tensor:
    """To a float32 that bf16 holds exactly. It takes the noise's lower 16 bits."""
    bits = (values.view(torch.int32) + (noise & 0xFFFF)) & -0x10000
    return torch.where(values.isnan(), values, bits.view(torch.float32))  # CUDA's NaN would wrap around to 0


def _split(values: Tensor, weight: Tensor, remainder: Tensor, noise: Tensor) -> None:
    """The weight is the nearest bf16, so the remainder has a sign. It takes the noise's next 8 bits."""
    bits = values.view(torch.int32) + (noise >> 16 & 0xFF)
    upper = (bits + 0x8000) & -0x10000
    weight.copy_(torch.where(values.isnan(), values, upper.view(torch.float32)))
    remainder.view(torch.int8).copy_((bits - upper) >> 8)
