"""One variable-length FlashAttention call for a whole pack, on CUDA."""

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from trl_ext.engine.attention.spans import Spans


def supports(query: Tensor, value: Tensor) -> bool:
    size = query.shape[-1]
    if not (query.is_cuda and query.dtype in (torch.bfloat16, torch.float16)):
        return False
    major, minor = torch.cuda.get_device_capability(query.device)
    largest = 256 if (major, minor) in ((8, 0), (9, 0)) else 192  # other cards lack the shared memory for more
    return major >= 8 and size == value.shape[-1] and size % 8 == 0 and size <= largest


def attend(query: Tensor, key: Tensor, value: Tensor, spans: Spans, scale: float) -> Tensor:
    """Tensors are [tokens, heads, size]. FlashAttention aligns its mask at the last key, as spans need."""
    output = varlen_attn(
        query.contiguous(),
        key.contiguous(),
        value.contiguous(),
        spans.query_offsets,
        spans.key_offsets,
        max(spans.query_sizes),
        max(spans.key_sizes),
        scale=scale,
        window_size=(spans.window - 1 if spans.window else -1, 0),
        enable_gqa=query.shape[1] != key.shape[1],
    )
    assert isinstance(output, Tensor)
    return output
