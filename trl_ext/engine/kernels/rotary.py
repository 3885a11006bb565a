"""Rotary position embeddings in one launch each way.

Shapes: B rows, T tokens, H heads, D head size, R the width of the cosines and sines.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from trl_ext.engine.kernels.launch import launch

HEADS_PER_PROGRAM = 16


def rotate(states_BTHD: Tensor, cos_BTR: Tensor, sin_BTR: Tensor, half: int, dtype: torch.dtype) -> Tensor:
    """Rotate each pair of columns `i` and `half + i`, and copy those after `2 * half`. R is `half` or twice that."""
    shape = (*states_BTHD.shape[:2], -1)
    return _Rotate.apply(
        states_BTHD, cos_BTR.expand(shape).contiguous(), sin_BTR.expand(shape).contiguous(), half, dtype
    )


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, cos: Tensor, sin: Tensor, half: int, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.half, ctx.dtype = half, states.dtype
        return _rotated(states, cos, sin, half, dtype, back=False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return _rotated(grad, cos, sin, ctx.half, ctx.dtype, back=True), None, None, None, None


def _rotated(states: Tensor, cos: Tensor, sin: Tensor, half: int, dtype: torch.dtype, back: bool) -> Tensor:
    result, by_token = states.new_empty(states.shape, dtype=dtype), states.flatten(0, 1)
    by_token = by_token if by_token.stride(2) == 1 else by_token.contiguous()
    tokens, heads, size = by_token.shape
    launch(
        _rotate_kernel,
        (tokens, triton.cdiv(heads, HEADS_PER_PROGRAM)),
        by_token,
        cos,
        sin,
        result,
        *by_token.stride()[:2],
        HEADS=heads,
        SIZE=size,
        HALF=half,
        ANGLES=cos.shape[-1],
        BACK=back,
        BLOCK_HEADS=min(HEADS_PER_PROGRAM, triton.next_power_of_2(heads)),
        BLOCK_HALF=triton.next_power_of_2(half),
        BLOCK_REST=triton.next_power_of_2(max(1, size - 2 * half)),
    )
    return result


@triton.jit
def _rotate_kernel(
    states: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    result: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    HALF: tl.constexpr,
    ANGLES: tl.constexpr,
    BACK: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    BLOCK_REST: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    heads = (tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]).to(tl.int64)
    source, target = states + token * token_stride + heads * head_stride, result + (token * HEADS + heads) * SIZE
    columns = tl.arange(0, BLOCK_HALF)[None, :]
    is_angle, angles = columns < HALF, token * ANGLES + columns
    cos_first = tl.load(cos + angles, is_angle, 0.0).to(tl.float32)
    sin_first = tl.load(sin + angles, is_angle, 0.0).to(tl.float32)
    cos_second = tl.load(cos + angles + (ANGLES - HALF), is_angle, 0.0).to(tl.float32)
    sin_second = tl.load(sin + angles + (ANGLES - HALF), is_angle, 0.0).to(tl.float32)
    if BACK:  # the transposed matrix
        sin_first, sin_second = -sin_second, -sin_first
    inside = (heads < HEADS) & is_angle
    first = tl.load(source + columns, inside, 0.0).to(tl.float32)
    second = tl.load(source + HALF + columns, inside, 0.0).to(tl.float32)
    tl.store(target + columns, first * cos_first - second * sin_first, inside)
    tl.store(target + HALF + columns, second * cos_second + first * sin_second, inside)
    if SIZE > 2 * HALF:
        rest = 2 * HALF + tl.arange(0, BLOCK_REST)[None, :]
        is_rest = (heads < HEADS) & (rest < SIZE)
        tl.store(target + rest, tl.load(source + rest, is_rest, 0.0), is_rest)
