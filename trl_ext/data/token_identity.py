"""Tell whether the same rows have become the same tokens."""

from typing import Any

import xxhash

from trl_ext.data.held import HeldData
from trl_ext.data.packing import PackedData
from trl_ext.data.prepared import PreparedData
from trl_ext.sequences import sequences_of


def parts_of(data: Any) -> list[Any]:
    return list(data.parts.values()) if hasattr(data, "parts") else [data]


def hash_of_tokens(data: Any) -> str | None:
    """Of all tokens, and of which are scored. A stream has none, as its tokens are yet to come."""
    digest = xxhash.xxh3_128()
    for part in parts_of(data):
        rows = part.rows if isinstance(part, PackedData) else part
        if isinstance(rows, PreparedData):
            arrays = rows.arrays()
        elif isinstance(rows, HeldData):
            arrays = (array for sequence in sequences_of(rows) for array in (sequence.tokens, sequence.scored))
        else:
            return None
        for array in arrays:
            digest.update(array.tobytes())
    return digest.hexdigest()
