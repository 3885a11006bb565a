"""`torch.compile` for each layer of a model. Layers of one class share their compiled code."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import GradientCheckpointingLayer

from trl_ext.errors import warn_once

# A CUDA graph holds one shape, and every pack has another.
WITHOUT_GRAPHS = {"reduce-overhead": "default", "max-autotune": "max-autotune-no-cudagraphs"}


@dataclass(frozen=True)
class Compiler:
    backend: str = "inductor"
    mode: str | None = None

    def patches(self, model: nn.Module) -> list[tuple[Any, str, Any]]:
        mode = WITHOUT_GRAPHS.get(self.mode or "", self.mode)
        if mode != self.mode:
            warn_once(f"Compiling in the mode {mode}, since {self.mode} would record a graph for each size of pack.")
        layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
        return [
            (layer, "forward", torch.compile(layer.forward, backend=self.backend, mode=mode, dynamic=True))
            for layer in layers
        ]
