"""Per-token log-probabilities of one frozen model, on disk."""

import numpy as np
import xxhash

from trl_ext.cache import Store
from trl_ext.sequences import Example


class ScoreCache:
    """Stores the log-probabilities of each example's scored tokens.

    Args:
        by_step: An entry serves only the very step that it was scored in.
    """

    def __init__(self, model_key: str, by_step: bool) -> None:
        self._store, self._by_step = Store("reference", model_key), by_step
        self._unwritten: list[tuple[bytes, bytes]] = []

    def get(self, examples: list[Example]) -> np.ndarray | None:
        """The log-probabilities of all the examples' scored tokens, or `None` if any example is missing."""
        found = self._store.get(self._keys(examples))
        return None if None in found else np.frombuffer(bytearray().join(found), "<f4")  # type: ignore[arg-type]

    def add(self, examples: list[Example], logps: np.ndarray) -> None:
        """Buffer the examples' log-probabilities. They can be read after `commit`."""
        data, start = logps.astype("<f4").tobytes(), 0
        for key, example in zip(self._keys(examples), examples, strict=True):
            end = start + 4 * sum(sequence.num_scored for sequence in example.sequences)
            self._unwritten.append((key, data[start:end]))
            start = end

    def commit(self) -> None:
        entries, self._unwritten = self._unwritten, []
        if entries:
            self._store.put([key for key, _ in entries], [value for _, value in entries])

    def _keys(self, examples: list[Example]) -> list[bytes]:
        keys = [_key(example) for example in examples]
        step = xxhash.xxh3_128_digest(b"".join(keys)) if self._by_step else b""
        return [key + step for key in keys]


def _key(example: Example) -> bytes:
    """A hash of the example and its row number. Rounding depends on the pack, so duplicates get separate entries."""
    parts = [f"{example.source} {example.row}".encode(errors="replace")]
    for sequence in example.sequences:
        parts += [b"%d " % len(sequence.tokens), sequence.tokens.tobytes(), sequence.scored.tobytes()]
        parts += [item.digest.encode() for *_, item in sequence.media]
    return xxhash.xxh3_128_digest(b"".join(parts))
