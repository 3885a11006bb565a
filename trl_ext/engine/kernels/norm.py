"""RMSNorm in one launch each way. It computes in float32, and keeps only its input."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from trl_ext.engine.kernels.launch import as_rows, launch

BLOCK_ELEMENTS = 4096
# Each program of the backward pass sums the weight's gradient over its own rows, so that none needs an atomic add.
BACKWARD_PROGRAMS = 512


def rms_norm(states: Tensor, weight: Tensor, epsilon: float, offset: float, dtype: torch.dtype) -> Tensor:
    """`states / sqrt(mean(states²) + epsilon) * (offset + weight)` over the last dimension, as `dtype`."""
    if states.ndim == 4 and states.stride(1) < states.stride(2):  # heads that were moved before the tokens
        return rms_norm(states.transpose(1, 2), weight, epsilon, offset, dtype).transpose(1, 2)
    return _RMSNorm.apply(states, weight, epsilon, offset, dtype)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, epsilon: float, offset: float, dtype: torch.dtype) -> Tensor:
        rows, result = as_rows(states), states.new_empty(states.shape, dtype=dtype)
        block = _block(rows)
        grid = (triton.cdiv(len(rows), block["ROWS"]),)
        launch(_forward, grid, rows, weight, result, len(rows), rows.stride(0), epsilon, offset, **block)
        ctx.save_for_backward(states, weight)
        ctx.constants = epsilon, offset
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        states, weight = ctx.saved_tensors
        rows, grad_states = as_rows(states), states.new_empty(states.shape)
        block, trains = _block(rows), ctx.needs_input_grad[1]
        programs = min(BACKWARD_PROGRAMS, triton.cdiv(len(rows), block["ROWS"]))
        partial_sums = rows.new_empty(programs, rows.shape[1], dtype=torch.float32)
        tensors = rows, weight, grad.contiguous(), grad_states, partial_sums
        launch(_backward, (programs,), *tensors, len(rows), rows.stride(0), *ctx.constants, TRAINS=trains, **block)
        return grad_states, partial_sums.sum(0).to(weight.dtype) if trains else None, None, None, None


def _block(rows: Tensor) -> dict[str, Any]:
    columns = triton.next_power_of_2(rows.shape[1])
    height = max(1, BLOCK_ELEMENTS // columns)
    return {"WIDTH": rows.shape[1], "COLUMNS": columns, "ROWS": height, "num_warps": min(16, height * columns // 512)}


@triton.jit(do_not_specialize=["count"])
def _forward(
    states: tl.tensor,
    weight: tl.tensor,
    result: tl.tensor,
    count: tl.tensor,
    stride: tl.tensor,
    epsilon: tl.tensor,
    offset: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    inside = (rows < count) & (columns < WIDTH)
    x = tl.load(states + rows * stride + columns, inside, 0.0).to(tl.float32)
    gain = offset + tl.load(weight + columns, columns < WIDTH, 0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(x * x, 1) / WIDTH + epsilon)[:, None]
    tl.store(result + rows * WIDTH + columns, x * scale * gain, inside)


@triton.jit(do_not_specialize=["count"])
def _backward(
    states: tl.tensor,
    weight: tl.tensor,
    grad: tl.tensor,
    grad_states: tl.tensor,
    partial_sums: tl.tensor,
    count: tl.tensor,
    stride: tl.tensor,
    epsilon: tl.tensor,
    offset: tl.tensor,
    TRAINS: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    columns = tl.arange(0, COLUMNS)[None, :]
    gain = offset + tl.load(weight + columns, columns < WIDTH, 0.0).to(tl.float32)
    grad_gain = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(tl.program_id(0) * ROWS, count, tl.num_programs(0) * ROWS):
        rows = (first + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        inside = (rows < count) & (columns < WIDTH)
        x = tl.load(states + rows * stride + columns, inside, 0.0).to(tl.float32)
        dy = tl.load(grad + rows * WIDTH + columns, inside, 0.0).to(tl.float32)
        scale = tl.rsqrt(tl.sum(x * x, 1) / WIDTH + epsilon)[:, None]
        unit = tl.where(inside, x * scale, 0.0)
        along = tl.sum(dy * gain * unit, 1)[:, None] / WIDTH
        tl.store(grad_states + rows * WIDTH + columns, (dy * gain - unit * along) * scale, inside)
        if TRAINS:
            grad_gain += dy * unit
    if TRAINS:
        tl.store(partial_sums + tl.program_id(0) * WIDTH + columns, tl.sum(grad_gain, 0)[None, :], columns < WIDTH)
