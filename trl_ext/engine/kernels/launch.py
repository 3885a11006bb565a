"""What all kernels share."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor


def launch(kernel: Any, grid: tuple[int, ...], first: Tensor, *arguments: Any, **constants: Any) -> None:
    """Triton launches on the current device, which need not hold the tensors of a model spread over several."""
    with torch.cuda.device_of(first):
        kernel[grid](first, *arguments, **constants)


def as_rows(values: Tensor) -> Tensor:
    """Two dimensions, of which the last is dense. A half of a wider tensor stays a view."""
    rows = values.reshape(-1, values.shape[-1])
    return rows if rows.stride(1) == 1 else rows.contiguous()


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    # Near 0 the exponential form cancels, which a soft cap of 50 would magnify.
    series = x * (1 - x * x * (1 / 3 - x * x * (2 / 15)))
    return tl.where(tl.abs(x) < 0.1, series, 1 - 2 / (tl.exp(2 * tl.minimum(x, 20.0, tl.PropagateNan.ALL)) + 1))
