"""FSDP2 shards a model in place, so no wrapper gives it away."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn


def is_fully_sharded(module: nn.Module) -> bool:
    return dist.is_available() and dist.is_initialized() and hasattr(module, "reshard")


def is_shard(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


def reshard(model: nn.Module) -> None:
    """After a pass without gradients, some modules hold gathered copies in place of their weights."""
    for module in filter(is_fully_sharded, model.modules()):
        module.reshard()  # type: ignore[operator]


def compute_device(model: Any) -> torch.device:
    """Offloaded shards rest on the CPU, and are computed with elsewhere."""
    return (is_fully_sharded(model) and torch.accelerator.current_accelerator(check_available=True)) or model.device
