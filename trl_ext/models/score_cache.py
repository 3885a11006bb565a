"""Per-token log-probabilities of one frozen model, on disk."""

import numpy as np

from trl_ext.cache import Store
from trl_ext.sequences import TokenSequence


class ScoreCache:
    def __init__(self, model_key: str) -> None:
        self._store = Store("reference", model_key)

    def get(self, sequences: list[TokenSequence]) -> list[np.ndarray | None]:
        return [None if data is None else np.frombuffer(data, "<f4") for data in self._store.get(_keys(sequences))]

    def put(self, sequences: list[TokenSequence], logps: list[np.ndarray]) -> None:
        self._store.put(_keys(sequences), [values.astype("<f4").tobytes() for values in logps])


def _keys(sequences: list[TokenSequence]) -> list[bytes]:
    return [
        it.tokens.tobytes() + it.scored.tobytes() + "".join(medium.digest for *_, medium in it.media).encode()
        for it in sequences
    ]
