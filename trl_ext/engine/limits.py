"""Limits on tree attention that the self-check's few tokens cannot reveal, read from the model's config."""

from typing import Any

import torch
from torch import nn

ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}


def other_layer_types(config: Any) -> set[str]:
    """The model's recurrent, convolutional and sparse layer types, which a short test could mistake for attention."""
    return set(getattr(config, "layer_types", None) or ()) - ATTENTION_LAYERS


def longest_shared_row(config: Any) -> int | None:
    """The longest row that may share a pack. Past it, rotary frequencies depend on the pack's longest row."""
    parameters = getattr(config, "rope_parameters", None) or {}
    limits = []
    for rope in [parameters, *(value for value in parameters.values() if isinstance(value, dict))]:
        if rope.get("rope_type") == "longrope":
            limits.append(rope["original_max_position_embeddings"])
        elif "dynamic" in rope.get("rope_type", ""):
            limits.append(config.max_position_embeddings)
    return min(limits, default=None)


def largest_pack(config: Any) -> int | None:
    """The most tokens in a pack. Llama 4 scales queries by their index in the pack, from `floor_scale` on."""
    return config.floor_scale - 1 if getattr(config, "attn_temperature_tuning", False) else None


def forget_longest_row(model: nn.Module, device: torch.device) -> None:
    """Reset dynamic RoPE, which keeps the frequencies of the longest row so far until it sees a short one."""
    position = torch.zeros(1, 1, dtype=torch.long, device=device)
    for module in model.modules():
        rope_type = getattr(module, "rope_type", None)
        by_layer_type = rope_type if isinstance(rope_type, dict) else {None: rope_type}
        for layer_type, kind in by_layer_type.items():
            if not (isinstance(kind, str) and "dynamic" in kind):
                continue
            if layer_type:
                module(position.float(), position, layer_type)
            else:
                module(position.float(), position)
