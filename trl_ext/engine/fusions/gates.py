"""Fuse an activation with the product that follows it, while the model's own code runs around the two."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import GELUTanh, NewGELUActivation, SiLUActivation

from trl_ext.engine import kernels

IS_GELU = {nn.SiLU: False, SiLUActivation: False, GELUTanh: True, NewGELUActivation: True}
GATES = ("gate_proj", "gate_up_proj", "w3")  # a block with one of these multiplies its activation by something


def patches(model: nn.Module) -> list[tuple[Any, str, Any]]:
    return [
        (block, name, partial(_PendingActivation, is_gelu=IS_GELU[type(child)]))
        for block in model.modules()
        if any(hasattr(block, gate) for gate in GATES)
        for name, child in block.named_children()
        if type(child) in IS_GELU
    ]


@dataclass
class _PendingActivation:
    """An activation that is deferred until it is multiplied. Any other use raises, and so fails the self-check."""

    gate: Tensor
    is_gelu: bool

    def __mul__(self, up: Any) -> Tensor:
        gate = self.gate
        fits = isinstance(up, Tensor) and (up.shape, up.dtype) == (gate.shape, gate.dtype) and gate.numel() > 0
        if not (fits and kernels.run_on(gate.device)):
            return _plain(gate, up, self.is_gelu)
        if not kernels.passes("gated activation", _trial, gate.device, gate.dtype, gate.shape[-1], self.is_gelu):
            return _plain(gate, up, self.is_gelu)
        from trl_ext.engine.kernels.gate import gated

        return gated(gate, up, self.is_gelu)

    __rmul__ = __mul__


def _plain(gate: Tensor, up: Any, is_gelu: bool) -> Tensor:
    return (F.gelu(gate, approximate="tanh") if is_gelu else F.silu(gate)) * up


def _trial(device: torch.device, dtype: torch.dtype, width: int, is_gelu: bool) -> tuple[list[Tensor], list[Tensor]]:
    from trl_ext.engine.kernels.gate import gated

    inputs = [3 * values for values in kernels.noise(device, dtype, (5, width), (5, width))]
    return (
        kernels.with_gradients(partial(gated, is_gelu=is_gelu), inputs),
        kernels.with_gradients(partial(_plain, is_gelu=is_gelu), [values.float() for values in inputs]),
    )
