"""What a user may ask for in place of our kernels: `torch.compile`, and Liger's."""

import sys
from typing import Any

import torch
from torch import nn
from transformers import GradientCheckpointingLayer
from transformers.integrations.liger import apply_liger_kernel

from trl_ext.engine.fusions import Fusion
from trl_ext.errors import warn_once

# A CUDA graph holds one shape, and every pack has another.
WITHOUT_GRAPHS = {"reduce-overhead": "default", "max-autotune": "max-autotune-no-cudagraphs"}
# These stay off, because the engine's tiled head already avoids the full logits, for every loss.
LIGER_LOSSES = ("cross_entropy", "fused_linear_cross_entropy")


def compiled_layers(model: nn.Module, backend: Any, mode: str | None = None) -> Fusion:
    """Layers of one class share their compiled code, which takes any number of tokens."""
    if mode in WITHOUT_GRAPHS:
        warn_once(f"Compiling in the mode {WITHOUT_GRAPHS[mode]}, as {mode} would record a graph for each pack.")
        mode = WITHOUT_GRAPHS[mode]
    layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    patches = [
        (layer, "forward", torch.compile(layer.forward, backend=backend, mode=mode, dynamic=True)) for layer in layers
    ]
    return Fusion("compiled layers", patches)


def liger_kernels(model: nn.Module, options: dict[str, bool] | None = None) -> Fusion:
    """Liger's kernels, as patches that can be applied and removed.

    Liger patches the model and its family's module permanently. Here its changes are recorded and undone, so that the
    self-check has a plain model to compare with, and the saved or exported model needs no GPU.
    """
    sources = [source for name, source in list(sys.modules.items()) if name.startswith("transformers.models.")]
    owners = [*model.modules(), *(source for source in sources if ".modeling_" in source.__name__)]
    snapshots = [dict(vars(owner)) for owner in owners]
    try:
        apply_liger_kernel(model, (options or {}) | dict.fromkeys(LIGER_LOSSES, False))
        patches = [
            (owner, name, value)
            for owner, before in zip(owners, snapshots, strict=True)
            for name, value in vars(owner).items()
            if name not in before or before[name] is not value
        ]
    finally:
        for owner, before in zip(owners, snapshots, strict=True):
            for name in vars(owner).keys() - before.keys():
                del vars(owner)[name]
            vars(owner).update(before)
    return Fusion("Liger's kernels", patches)
