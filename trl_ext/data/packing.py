"""TRL's `packing=True`. The engine never pads, so this only decides how many rows make up a batch."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from typing import Any

from trl_ext.data.prepared import PreparedData
from trl_ext.data.streams import StreamedData
from trl_ext.sequences import Example, batched, sequences_of

ROWS_AT_ONCE = 1000


class PackedData:
    """Blocks of rows, each with at most `capacity` tokens."""

    def __init__(self, data: PreparedData, capacity: int) -> None:
        self._data = data
        self._blocks = [
            [indices[member] for member in block]
            for indices in batched(range(len(data)), ROWS_AT_ONCE)
            for block in _best_fit([data[index] for index in indices], capacity)
        ]
        self.summary, self.conversational, self.fingerprint = data.summary, data.conversational, data.fingerprint

    def __len__(self) -> int:
        return len(self._blocks)

    def __getitem__(self, index: int) -> Example:
        return _join([self._data[member] for member in self._blocks[index]])


class PackedStream:
    def __init__(self, data: StreamedData, capacity: int) -> None:
        self._data, self._capacity = data, capacity

    def __getattr__(self, name: str) -> Any:
        return getattr(self._data, name)

    def __iter__(self) -> Iterator[Example]:
        for examples in batched(self._data, ROWS_AT_ONCE):
            for block in _best_fit(examples, self._capacity):
                yield _join([examples[member] for member in block])


def _join(examples: list[Example]) -> Example:
    return Example(tuple(sequences_of(examples)), examples[0].row)


def _best_fit(examples: list[Example], capacity: int) -> list[list[int]]:
    """Longest first, each into the block that it leaves least room in."""
    sizes = [max(map(len, example.sequences)) for example in examples]
    blocks: list[list[int]] = []
    room: list[tuple[int, int]] = []  # (free tokens, block), sorted
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        place = bisect_left(room, (sizes[index], 0))
        if place == len(room):
            room.append((capacity, len(blocks)))
            blocks.append([])
        free, block = room.pop(place)
        blocks[block].append(index)
        insort(room, (free - sizes[index], block))
    return blocks
