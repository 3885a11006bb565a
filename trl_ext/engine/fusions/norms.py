"""Recognise RMSNorm by what a module computes, since each model has a class of its own for it."""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from trl_ext.engine import kernels
from trl_ext.engine.precision import compute_dtype

MAX_WIDTH = 16384  # a row must fit in one program's registers
TRIAL_ROWS = 600


def patches(model: nn.Module) -> list[tuple[Any, str, Any]]:
    return [(module, "forward", _FusedNorm(module)) for module in model.modules() if _may_be_norm(module)]


def _may_be_norm(module: nn.Module) -> bool:
    """Whether the module looks like an RMSNorm. One with a patched `forward`, as from Accelerate, is skipped."""
    names = [name for name, _ in (*module.named_parameters(), *module.named_buffers())]
    return "Norm" in type(module).__name__ and names == ["weight"] and "forward" not in vars(module)


class _FusedNorm:
    """Replaces a norm's `forward`. The norm is measured on the first call, as a sharded weight has no shape before."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self._is_measured = False
        self._formula: tuple[float, float] | None = None

    def __call__(self, *arguments: Any, **options: Any) -> Tensor:
        formula = self._formula_for(arguments[0]) if len(arguments) == 1 and not options else None
        if formula:
            from trl_ext.engine.kernels.norm import rms_norm

            # The result has autocast's dtype, or each linear layer that follows would cast it again.
            return rms_norm(arguments[0], self.module.weight, *formula, compute_dtype(arguments[0]))
        return type(self.module).forward(self.module, *arguments, **options)

    def _formula_for(self, states: Tensor) -> tuple[float, float] | None:
        weight, width, dtype = self.module.weight, states.shape[-1], compute_dtype(states)
        fits = weight.shape == (width,) and width <= MAX_WIDTH and dtype == compute_dtype(weight)
        if not (fits and states.numel() and kernels.run_on(states.device)):
            return None
        if not self._is_measured:
            self._formula, self._is_measured = _measure(self.module, width), True
        if self._formula and kernels.passes("norm", _trial, states.device, dtype, states.dtype, weight.dtype, width):
            return self._formula
        return None


def _measure(module: Any, width: int) -> tuple[float, float] | None:
    """Find the epsilon and weight offset with which `_plain` equals this module, on inputs from tiny to huge."""
    epsilon = getattr(module, "variance_epsilon", None) or getattr(module, "eps", None)
    if not isinstance(epsilon, float):
        return None
    states, weight = kernels.noise(torch.device("cpu"), torch.float32, (1, 11, width), (width,))
    states = (states + 0.5) * torch.logspace(-5, 5, 11)[:, None]
    clone = copy.copy(module)
    vars(clone)["weight"] = weight
    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            result = type(module).forward(clone, states)
    except (RuntimeError, TypeError, ValueError):  # the module expects other shapes, or cannot run on a CPU
        return None
    for offset in (0.0, 1.0):
        wanted = _plain(states, weight, epsilon, offset)
        if result.shape == wanted.shape and torch.allclose(result.float(), wanted, rtol=1e-5, atol=1e-7):
            return epsilon, offset
    return None


def _plain(states: Tensor, weight: Tensor, epsilon: float, offset: float) -> Tensor:
    states = states.float()
    return states * (states.square().mean(-1, keepdim=True) + epsilon).rsqrt() * (offset + weight.float())


def _trial(
    device: torch.device, dtype: torch.dtype, input_dtype: torch.dtype, weight_dtype: torch.dtype, width: int
) -> tuple[list[Tensor], list[Tensor]]:
    from trl_ext.engine.kernels.norm import rms_norm

    states, weight = kernels.noise(device, input_dtype, (TRIAL_ROWS, width), (width,))
    inputs = states, weight.to(weight_dtype)
    return (
        kernels.with_gradients(partial(rms_norm, epsilon=0.1, offset=1.0, dtype=dtype), inputs),
        kernels.with_gradients(partial(_plain, epsilon=0.1, offset=1.0), inputs),
    )
