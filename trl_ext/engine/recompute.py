"""Under activation checkpointing, recompute only the layers whose activations there is no room for."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psutil
import torch
from transformers import GradientCheckpointingLayer

from trl_ext.engine.tree import Tree

MOST_ON_A_CPU = 2**29  # first touches of more cost as much as recomputing, and a container's limit cannot be seen
BYTES_PER_TRAINED_WEIGHT = 14  # still to come: its gradient, Adam's moments, and a half-precision copy


def spare_bytes(model: Any, device: torch.device) -> int:
    """A share of what will be free once the optimiser has its state."""
    if device.type not in ("cpu", "cuda"):
        return 0
    to_come = BYTES_PER_TRAINED_WEIGHT * sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    if device.type == "cpu":
        return max(0, min(MOST_ON_A_CPU, (psutil.virtual_memory().available - to_come) // 4))
    free = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return max(0, (free - to_come) // 2)


def bytes_per_layer(config: Any, tokens: int, keys: int, in_half: bool) -> int:
    """About what a gated transformer layer keeps for its backward pass. `keys` counts a prefix once for each row."""
    width = config.hidden_size
    inner = getattr(config, "intermediate_size", None)
    inner = (inner if isinstance(inner, int) else 4 * width) * (getattr(config, "num_experts_per_tok", None) or 1)
    return (tokens * (40 * width + 10 * inner) + keys * 4 * width) * (2 if in_half else 3) // 2


@contextmanager
def keeping_what_fits(model: Any, config: Any, tree: Tree, spare: int, autocast: torch.dtype | None) -> Iterator[None]:
    """Keep the activations of the last layers, which are the first to be freed again, within `spare` bytes."""
    count = spare // bytes_per_layer(config, len(tree.tokens), sum(map(len, tree.paths)), bool(autocast))
    layers = [it for it in model.modules() if isinstance(it, GradientCheckpointingLayer) and it.gradient_checkpointing]
    kept = layers[::-1][:count]
    for layer in kept:
        layer.gradient_checkpointing = False
    try:
        yield
    finally:
        for layer in kept:
            layer.gradient_checkpointing = True
