"""Recognise FSDP2, which shards a model in place and so has no wrapper class to test for."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn


def is_fully_sharded(module: nn.Module) -> bool:
    return dist.is_available() and dist.is_initialized() and hasattr(module, "reshard")


def is_shard(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


def reshard(model: nn.Module) -> None:
    """Restore FSDP2's shards. After a pass without gradients, some modules still hold their gathered weights."""
    for module in filter(is_fully_sharded, model.modules()):
        module.reshard()  # type: ignore[operator]


def compute_device(model: Any) -> torch.device:
    """The device that the model computes on. With FSDP2's CPU offloading, that is not where its weights are."""
    return (is_fully_sharded(model) and torch.accelerator.current_accelerator(check_available=True)) or model.device
