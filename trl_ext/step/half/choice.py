"""Which implementation of the arithmetic a device gets."""

from functools import cache
from types import ModuleType

import torch
from accelerate.utils import gather_object
from torch import Tensor

from trl_ext.engine import kernels
from trl_ext.step.half import rounding

TRIAL_SIZE = 5000


@cache
def arithmetic_for(device: torch.device) -> ModuleType:
    """All processes call this together, and get the same: the two differ by rounding, so replicas would drift."""
    is_sound = kernels.run_on(device) and kernels.passes("update of bf16 weights", _trial, device, torch.bfloat16)
    if not all(gather_object([is_sound])):
        return rounding
    from trl_ext.step.half import fused

    return fused


def _trial(device: torch.device, dtype: torch.dtype) -> tuple[list[Tensor], list[Tensor]]:
    from trl_ext.step.half import fused

    return _changes(fused, device, dtype), _changes(rounding, device, dtype)


def _changes(arithmetic: ModuleType, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    """Both draw the same noise. The values themselves would hide a small change that is wrong."""
    weight, gradient, mean, square, total = kernels.noise(device, dtype, *[(TRIAL_SIZE,)] * 5)
    remainder = torch.arange(TRIAL_SIZE, device=device).to(torch.uint8)
    first_weight, first_total = rounding.join(weight, remainder), total.float()
    step = rounding.AdamStep(kept=0.999, rate=1e-3, beta1=0.9, beta2=0.999, correction=0.5, eps=1e-8)
    arithmetic.adamw(weight, remainder, gradient, mean, square.abs_(), step, key=2**31 - 7)
    arithmetic.add(total, gradient / 100, key=1)
    return [rounding.join(weight, remainder) - first_weight, mean, square, total.float() - first_total]
