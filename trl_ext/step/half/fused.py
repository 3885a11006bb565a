"""`add` and `adamw` of `rounding.py`, each in one pass over memory. This imports Triton."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from trl_ext.engine.kernels.launch import launch
from trl_ext.step.half import rounding
from trl_ext.step.half.rounding import AdamStep

BLOCK = 1024
FIRST_FACTOR, SECOND_FACTOR = tl.constexpr(rounding.FIRST_FACTOR), tl.constexpr(rounding.SECOND_FACTOR)


def add(total: Tensor, addend: Tensor, key: int) -> None:
    launch(_add, (triton.cdiv(total.numel(), BLOCK),), total, addend, total.numel(), key, BLOCK=BLOCK)


def adamw(
    weight: Tensor, remainder: Tensor, gradient: Tensor, mean: Tensor, square: Tensor, step: AdamStep, key: int
) -> None:
    tensors = weight, remainder.view(torch.int8), gradient, mean, square
    shares = 1 - step.beta1, 1 - step.beta2  # in float32, 1 - 0.999 would be off in its fifth digit
    launch(_adamw, (triton.cdiv(weight.numel(), BLOCK),), *tensors, weight.numel(), key, *step, *shares, BLOCK=BLOCK)


@triton.jit(do_not_specialize=["key"])
def _add(total: tl.tensor, addend: tl.tensor, size: tl.tensor, key: tl.tensor, BLOCK: tl.constexpr) -> None:
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = places < size
    values = tl.load(total + places, inside).to(tl.float32) + tl.load(addend + places, inside).to(tl.float32)
    tl.store(total + places, _rounded(values, _noise(places, key)), inside)


@triton.jit(do_not_specialize=["key"])
def _adamw(
    weight: tl.tensor,
    remainder: tl.tensor,
    gradient: tl.tensor,
    mean: tl.tensor,
    square: tl.tensor,
    size: tl.tensor,
    key: tl.tensor,
    kept: tl.tensor,
    rate: tl.tensor,
    beta1: tl.tensor,
    beta2: tl.tensor,
    correction: tl.tensor,
    eps: tl.tensor,
    share1: tl.tensor,
    share2: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = places < size
    noise = _noise(places, key)
    grad = tl.load(gradient + places, inside).to(tl.float32)
    first = beta1 * tl.load(mean + places, inside).to(tl.float32) + share1 * grad
    second = beta2 * tl.load(square + places, inside).to(tl.float32) + share2 * grad * grad
    tl.store(mean + places, _upper_half(first, first.to(tl.int32, bitcast=True) + 0x8000), inside)
    tl.store(square + places, _rounded(second, noise), inside)

    old = tl.load(weight + places, inside).to(tl.float32)
    joined = old.to(tl.int32, bitcast=True) + (tl.load(remainder + places, inside).to(tl.int32) << 8)
    values = tl.where(old == 0, 0.0, joined.to(tl.float32, bitcast=True)) * kept
    values -= rate * first / (tl.sqrt_rn(second) / correction + eps)
    bits = values.to(tl.int32, bitcast=True) + (noise >> 16 & 0xFF)
    upper = (bits + 0x8000) & -0x10000
    tl.store(weight + places, _upper_half(values, upper), inside)
    tl.store(remainder + places, ((bits - upper) >> 8).to(tl.int8), inside)


@triton.jit
def _noise(places: tl.tensor, key: tl.tensor) -> tl.tensor:
    bits = places.to(tl.int32) + key
    bits = (bits ^ (bits >> 16 & 0xFFFF)) * FIRST_FACTOR
    bits = (bits ^ (bits >> 15 & 0x1FFFF)) * SECOND_FACTOR
    return bits ^ (bits >> 16 & 0xFFFF)


@triton.jit
def _rounded(values: tl.tensor, noise: tl.tensor) -> tl.tensor:
    return _upper_half(values, values.to(tl.int32, bitcast=True) + (noise & 0xFFFF))


@triton.jit
def _upper_half(values: tl.tensor, bits: tl.tensor) -> tl.tensor:
    """Of `bits`, as bf16. It stays NaN where `values` is."""
    return tl.where(values != values, 0x7FC0, bits >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)
