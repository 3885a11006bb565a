"""A whole copy of a sharded model."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from trl_ext.errors import InputError
from trl_ext.models import loading, trainable, weights
from trl_ext.runtime import Runtime


class WholeCopy:
    """A frozen model that each process can run alone. It holds weights only while it is `filled`.

    Args:
        autocast: The dtype that it will compute in, if any. Matrices are then held in that dtype alone.
    """

    def __init__(self, original: Any, runtime: Runtime, autocast: torch.dtype | None) -> None:
        if getattr(original, "is_quantized", False):
            raise InputError("A model that is both quantised and sharded cannot generate locally. Use DDP or ZeRO-2.")
        self.original, self._autocast = original, autocast
        loader = loading.language_model_loader(original.config)
        with loading.unsharded(), torch.device("meta"):
            replica = loader.from_config(copy.deepcopy(original.config), trust_remote_code=runtime.trust_remote_code)
            if loading.has_adapter(original):
                replica = trainable.add_adapter(replica, copy.deepcopy(original.active_peft_config), [])
        self._replica = replica

    @contextmanager
    def filled(self) -> Iterator[Any]:
        """All processes enter this together."""
        replica = self._replica
        replica.generation_config = self.original.generation_config
        try:
            for name, parameter in list(replica.named_parameters()):
                (values,) = weights.read(self.original, [name]).values()
                is_cast = self._autocast and values.ndim > 1 and values.is_floating_point()
                _replace(parameter, values.to(self._autocast) if is_cast else values)
            for name, buffer in list(replica.named_buffers()):
                torch.utils.swap_tensors(buffer, self.original.get_buffer(name).clone())
            yield replica
        finally:
            for parameter in replica.parameters():
                _replace(parameter, torch.empty_like(parameter, device="meta"))


def _replace(parameter: nn.Parameter, values: Tensor) -> None:
    """Swap a parameter's values in place, so that tied weights stay tied."""
    torch.utils.swap_tensors(parameter, nn.Parameter(values, requires_grad=False))
