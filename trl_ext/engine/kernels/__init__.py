"""Triton kernels, and the check that each must pass on this device before it is used.

The modules here import Triton, so import them only where `run_on` holds.
"""

import os
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from importlib.util import find_spec

import torch
from torch import Tensor

from trl_ext.errors import warn_once

# The error allowed against float32, as a share of the result's norm. Rounding to bf16 alone gives about 0.003.
HALF_TOLERANCE = 0.02
FLOAT32_TOLERANCE = 1e-3

# Runs a kernel and its plain counterpart on random inputs, given a device, a dtype and the kernel's settings.
Trial = Callable[..., tuple[Sequence[Tensor], Sequence[Tensor]]]


def are_wanted(device: torch.device) -> bool:
    """Whether to use fused kernels. `TRL_EXT_KERNELS=0` disables them, for faults that would crash even a trial."""
    return device.type == "cuda" and os.environ.get("TRL_EXT_KERNELS") != "0"


def run_on(device: torch.device) -> bool:
    """Whether Triton kernels may be used on this device."""
    return are_wanted(device) and _has_triton()


@cache
def _has_triton() -> bool:
    if find_spec("triton") is None:
        warn_once("Triton is not installed, so the head and the layers run unfused, with equal results but slower.")
        return False
    return True


@cache
def passes(part: str, trial: Trial, device: torch.device, dtype: torch.dtype, *settings: Hashable) -> bool:
    """Whether a kernel gives its counterpart's values and gradients. It is tried once, and a failure is logged."""
    tolerance = HALF_TOLERANCE if dtype.itemsize < 4 else FLOAT32_TOLERANCE
    try:
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast(device.type, enabled=False),
            # Inside a checkpointed layer, the trial's saved tensors must not be taken for the layer's.
            torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved),
        ):
            results = zip(*trial(device, dtype, *settings), strict=True)
            error = max(_relative_error(got, wanted) for got, wanted in results)
        fault = None if error <= tolerance else f"its results are off by {error:.2g} of their size"
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:  # a compiler or a card that cannot build it
        fault = f"it fails here ({type(failure).__name__}: {str(failure).strip()[:300]})"
    if fault:
        warn_once(f"Not using the fused {part}, since {fault}. The plain one gives equal results, but is slower.")
    return fault is None


def noise(device: torch.device, dtype: torch.dtype, *shapes: Sequence[int]) -> list[Tensor]:
    """Random tensors for a trial, from a generator of their own so that the run's random state is unchanged."""
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(tuple(shape), generator=generator).to(device, dtype) for shape in shapes]


def with_gradients(function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
    """The function's result, and the gradients of a fixed random sum of it."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    result = function(*leaves)
    # `noise` always starts from one seed, so a few values are skipped to keep the weights from equalling an input.
    _, weights = noise(result.device, torch.float32, (7,), result.shape)
    return [result, *torch.autograd.grad(result, leaves, weights.to(result.dtype))]


def _relative_error(got: Tensor, wanted: Tensor) -> float:
    got, wanted = got.detach().float(), wanted.detach().float()
    return ((got - wanted).norm() / (wanted.norm() + 1e-12)).nan_to_num(torch.inf).item()
