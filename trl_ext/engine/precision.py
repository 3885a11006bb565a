"""The dtypes in which matrix products are computed and accumulated."""

import torch
from torch import Tensor


def compute_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype in which a matrix multiply with this tensor would run."""
    device = tensor.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else tensor.dtype


def add_product(total: Tensor, first: Tensor, second: Tensor, overwrite: bool = False) -> None:
    """`total += first @ second`. On CUDA a float32 total takes a half-precision product without its rounding."""
    beta = 0 if overwrite else 1
    if total.dtype == first.dtype:
        total.addmm_(first, second, beta=beta)
    elif _has_mixed_product(total):
        torch.addmm(total, first, second, beta=beta, out_dtype=torch.float32, out=total)
    elif overwrite:
        total.copy_(first @ second)
    else:
        total.add_(first @ second)


def _has_mixed_product(total: Tensor) -> bool:
    return total.is_cuda and total.dtype == torch.float32
