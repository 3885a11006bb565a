"""SwiGLU and GeGLU in one launch each way. The activation is computed again, and so never stored."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from trl_ext.engine.kernels.launch import as_rows, launch

BLOCK = 1024


def gated(gate: Tensor, up: Tensor, is_gelu: bool) -> Tensor:
    """`silu(gate) * up`, or the same with GELU in its tanh form."""
    return _Gated.apply(gate, up, is_gelu)


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, is_gelu: bool) -> Tensor:
        result = gate.new_empty(gate.shape)
        _over_rows(_forward, gate, up, is_gelu, result)
        ctx.save_for_backward(gate, up)
        ctx.is_gelu = is_gelu
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gate, up = ctx.saved_tensors
        grad_gate, grad_up = gate.new_empty(gate.shape), up.new_empty(up.shape)
        _over_rows(_backward, gate, up, ctx.is_gelu, grad.contiguous(), grad_gate, grad_up)
        return grad_gate, grad_up, None


def _over_rows(kernel: Any, gate: Tensor, up: Tensor, is_gelu: bool, *dense: Tensor) -> None:
    gate, up = as_rows(gate), as_rows(up)
    count, width = gate.shape
    grid = (count, triton.cdiv(width, BLOCK))
    launch(kernel, grid, gate, up, *dense, gate.stride(0), up.stride(0), width, IS_GELU=is_gelu, BLOCK=BLOCK)


@triton.jit
def _sigmoid_factor(x: tl.tensor, IS_GELU: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Both activations are `x * sigmoid(f(x))`. Returns that sigmoid, and the derivative of `f`."""
    if IS_GELU:
        inner = 1.5957691216057308 * x * (1 + 0.044715 * x * x)  # the factor is sqrt(8 / pi)
        derivative = 1.5957691216057308 * (1 + 3 * 0.044715 * x * x)
    else:
        inner = x
        derivative = tl.full(x.shape, 1.0, tl.float32)
    return tl.sigmoid(tl.maximum(inner, -80.0, tl.PropagateNan.ALL)), derivative


@triton.jit
def _forward(
    gate: tl.tensor,
    up: tl.tensor,
    result: tl.tensor,
    gate_stride: tl.tensor,
    up_stride: tl.tensor,
    width: tl.tensor,
    IS_GELU: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < width
    x = tl.load(gate + row * gate_stride + columns, inside, 0.0).to(tl.float32)
    y = tl.load(up + row * up_stride + columns, inside, 0.0).to(tl.float32)
    sigmoid, _ = _sigmoid_factor(x, IS_GELU)
    tl.store(result + row * width + columns, x * sigmoid * y, inside)


@triton.jit
def _backward(
    gate: tl.tensor,
    up: tl.tensor,
    grad: tl.tensor,
    grad_gate: tl.tensor,
    grad_up: tl.tensor,
    gate_stride: tl.tensor,
    up_stride: tl.tensor,
    width: tl.tensor,
    IS_GELU: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, places = columns < width, row * width + columns
    x = tl.load(gate + row * gate_stride + columns, inside, 0.0).to(tl.float32)
    y = tl.load(up + row * up_stride + columns, inside, 0.0).to(tl.float32)
    incoming = tl.load(grad + places, inside, 0.0).to(tl.float32)
    sigmoid, derivative = _sigmoid_factor(x, IS_GELU)
    tl.store(grad_gate + places, incoming * y * sigmoid * (1 + x * (1 - sigmoid) * derivative), inside)
    tl.store(grad_up + places, incoming * x * sigmoid, inside)
