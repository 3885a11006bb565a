"""Tell whether the same rows have become the same tokens."""

from typing import Any

import xxhash

from trl_ext.data.held import HeldData
from trl_ext.data.interface import FixedData, Stream
from trl_ext.data.mixing import MixedData, MixedStream
from trl_ext.data.packing import PackedData
from trl_ext.data.prepared import PreparedData
from trl_ext.sequences import sequences_of


def parts_of(data: Any) -> list[Any]:
    """The data sets that a mixture is made of. Any other data is its own only part."""
    return list(data.parts.values()) if isinstance(data, MixedData | MixedStream) else [data]


def hash_of_tokens(data: FixedData | Stream) -> str | None:
    """A hash of all tokens and of which are scored, or `None` for a stream, whose tokens are not known yet."""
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
