"""What a tiny self-check cannot see, read from the model's config."""

from typing import Any

import torch
from torch import nn

ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}


def other_layer_types(config: Any) -> set[str]:
    """Recurrent, convolutional and sparse layers, which may pass for attention on a few tokens."""
    return set(getattr(config, "layer_types", None) or ()) - ATTENTION_LAYERS


def longest_shared_row(config: Any) -> int | None:
    """Past this length, rotary frequencies depend on the longest row in the forward pass."""
    parameters = getattr(config, "rope_parameters", None) or {}
    limits = []
    for rope in [parameters, *(value for value in parameters.values() if isinstance(value, dict))]:
        if rope.get("rope_type") == "longrope":
            limits.append(rope["original_max_position_embeddings"])
        elif "dynamic" in rope.get("rope_type", ""):
            limits.append(config.max_position_embeddings)
    return min(limits, default=None)


def largest_pack(config: Any) -> int | None:
    """Llama 4 scales queries by their index in the pack. Below `floor_scale` that scale is 1."""
    return config.floor_scale - 1 if getattr(config, "attn_temperature_tuning", False) else None


def forget_longest_row(model: nn.Module, device: torch.device) -> None:
    """Dynamic RoPE keeps the frequencies of the longest row so far, until it sees a short one."""
    position = torch.zeros(1, 1, dtype=torch.long, device=device)
    for module in model.modules():
        kinds = getattr(module, "rope_type", None)
        for layer_type, kind in (kinds if isinstance(kinds, dict) else {None: kinds}).items():
            if isinstance(kind, str) and "dynamic" in kind:
                module(position.float(), position, *([layer_type] if layer_type else []))
