"""One variable-length FlashAttention call for a whole pack, on CUDA."""

import inspect

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from trl_ext.engine.attention.spans import Layer, Spans

# Older releases of torch lack this argument, and always accept grouped-query attention.
HAS_ENABLE_GQA = "enable_gqa" in inspect.signature(varlen_attn).parameters


def supports(query: Tensor, value: Tensor, layer: Layer) -> bool:
    size = query.shape[-1]
    # Only these compute capabilities (such as the A100's and the H100's) have the shared memory for heads over 192.
    max_size = 256 if torch.cuda.get_device_capability(query.device) in ((8, 0), (9, 0)) else 192
    return not layer.needs_eager and size == value.shape[-1] and size % 8 == 0 and size <= max_size


def attend(query: Tensor, key: Tensor, value: Tensor, spans: Spans, layer: Layer) -> Tensor:
    """Tensors are [nodes, heads, size]. FlashAttention aligns its mask at the last key, as spans need."""
    output = varlen_attn(
        query.contiguous(),
        spans.gather(key).contiguous(),
        spans.gather(value).contiguous(),
        spans.query_offsets,
        spans.key_offsets,
        max(spans.query_sizes),
        max(spans.key_sizes),
        scale=layer.scale,
        window_size=(spans.window - 1 if spans.window else -1, 0),
        **{"enable_gqa": query.shape[1] != key.shape[1]} if HAS_ENABLE_GQA else {},  # type: ignore[arg-type]
    )
    assert isinstance(output, Tensor)
    return output
