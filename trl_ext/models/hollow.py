"""Under FSDP2 the first process loads a model, and hands each of the others its shards."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from accelerate import PartialState
from accelerate.utils import broadcast_object_list
from torch import Tensor, nn
from transformers import PreTrainedModel

from trl_ext.engine.sharding import is_shard


def fill_with_zeros(model: nn.Module) -> None:
    """Give a meta-device model zero weights, so that it can be set up like a real one. They take no memory."""

    def zeros_like(tensor: Tensor) -> Tensor:
        if not (tensor.is_meta and tensor.numel()):
            return torch.zeros_like(tensor, device="cpu") if tensor.is_meta else tensor
        return torch.from_numpy(np.zeros(tensor.nbytes, np.uint8)).view(tensor.dtype).view(tensor.shape)

    replace_tensors(model, zeros_like)


def replace_tensors(model: nn.Module, make: Callable[[Tensor], Tensor]) -> None:
    """Replace each parameter and each buffer with what `make` gives for it."""
    _replace_parameters(model, make)
    for name, buffer in list(model.named_buffers()):
        _set_buffer(model, name, make(buffer))


def shard_from_first(model: Any, shard: Callable[[], Any], raises_trainable: bool, is_offloaded: bool) -> None:
    """All processes call this together. No device ever holds more than its shards and one whole weight.

    Args:
        shard: Applies `fully_shard`, to a model whose weights are on the meta device by then.
        raises_trainable: Cast the trainable weights to float32.
    """
    from torch.distributed.tensor import distribute_tensor

    state = PartialState()
    _use_kernels_as_first(model)
    values = {name: weight.data for name, weight in model.named_parameters()} if state.is_main_process else {}
    buffers = dict(model.named_buffers(remove_duplicate=False))

    def without_values(weight: Tensor) -> Tensor:
        dtype = torch.float32 if raises_trainable and weight.requires_grad else weight.dtype
        return torch.empty_like(weight, device="meta", dtype=dtype)

    _replace_parameters(model, without_values)
    shard()
    model.to_empty(device="cpu" if is_offloaded else state.device)
    for name, weight in model.named_parameters():
        assert is_shard(weight)
        whole = torch.empty(weight.shape, dtype=weight.dtype, device=state.device)
        if state.is_main_process:
            whole.copy_(values.pop(name))
        weight.detach().to_local().copy_(distribute_tensor(whole, weight.device_mesh, weight.placements).to_local())
    for name, buffer in buffers.items():
        moved = buffer.to(state.device, copy=True).contiguous()
        torch.distributed.broadcast(moved, 0)
        _set_buffer(model, name, moved)


def _use_kernels_as_first(model: nn.Module) -> None:
    """Switch on the Hub's kernels in the same submodels as on the first process."""
    parts = {name: module for name, module in model.named_modules() if isinstance(module, PreTrainedModel)}
    for name in broadcast_object_list([[name for name, part in parts.items() if part.use_kernels]])[0]:
        if not parts[name].use_kernels:
            parts[name].set_use_kernels(True)


def _replace_parameters(model: nn.Module, make: Callable[[Tensor], Tensor]) -> None:
    """Replace each parameter with `make(parameter)`. Tied parameters stay tied."""
    new = {weight: nn.Parameter(make(weight), weight.requires_grad) for weight in model.parameters()}
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            module.register_parameter(name, new[weight])


def _set_buffer(model: nn.Module, name: str, values: Tensor) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(owner), attribute, values)
