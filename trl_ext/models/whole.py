"""A whole copy of a sharded model."""

import copy
from typing import Any

import torch

from trl_ext.errors import InputError
from trl_ext.models import loading, trainable, weights


def whole_copy(model: Any, args: Any) -> Any:
    """All processes call this together. Each gets a frozen model that it can run alone."""
    if getattr(model, "is_quantized", False):
        raise InputError("A model that is both quantised and sharded cannot generate locally. Use DDP or ZeRO-2.")
    loader = loading.language_model_loader(model.config)
    with loading.unsharded(args), torch.device("meta"):
        twin = loader.from_config(copy.deepcopy(model.config), trust_remote_code=args.trust_remote_code)
        if loading.has_adapter(model):
            twin = trainable.add_adapter(twin, copy.deepcopy(model.active_peft_config), [])
    twin.generation_config = model.generation_config
    for name, empty in list(twin.named_parameters()):  # swapped in place, so that tied weights stay tied
        (values,) = weights.read(model, [name]).values()
        torch.utils.swap_tensors(empty, torch.nn.Parameter(values, requires_grad=False))
    for name, empty in list(twin.named_buffers()):
        torch.utils.swap_tensors(empty, model.get_buffer(name).clone())
    return twin
