"""Per-token log-probabilities of one frozen model, on disk."""

import sqlite3
from collections.abc import Callable
from contextlib import closing
from typing import TypeVar

import numpy as np
import xxhash

from trl_ext.cache import cache_folder
from trl_ext.errors import logger
from trl_ext.sequences import TokenSequence

FORMAT_VERSION = 1

T = TypeVar("T")


class ScoreCache:
    """One SQLite file per model, so that runs can share it and memory does not grow with the data."""

    def __init__(self, model_key: str) -> None:
        self.path = (
            cache_folder("reference") / f"{xxhash.xxh3_128_hexdigest(model_key.encode())}.v{FORMAT_VERSION}.sqlite"
        )

    def get(self, sequences: list[TokenSequence]) -> list[np.ndarray | None]:
        return self._transact(lambda database: [_find(database, sequence) for sequence in sequences])

    def put(self, sequences: list[TokenSequence], logps: list[np.ndarray]) -> None:
        """Sound entries stay as they are, so that a run never sees its reference change in the last digit."""

        def insert(database: sqlite3.Connection) -> None:
            for sequence, values in zip(sequences, logps, strict=True):
                if _find(database, sequence) is None:
                    data = values.astype("<f4").tobytes()
                    entry = (_key(sequence), data, xxhash.xxh3_64_digest(data))
                    database.execute("INSERT OR REPLACE INTO scores VALUES (?, ?, ?)", entry)

        self._transact(insert)

    def _transact(self, action: Callable[[sqlite3.Connection], T], may_rebuild: bool = True) -> T:
        try:
            with closing(sqlite3.connect(self.path, timeout=600)) as database, database:
                database.execute("CREATE TABLE IF NOT EXISTS scores (key BLOB PRIMARY KEY, logps BLOB, checksum BLOB)")
                return action(database)
        except sqlite3.DatabaseError as error:
            if not may_rebuild or isinstance(error, sqlite3.OperationalError):
                raise OSError(f"Cannot use {self.path}: {error}. Set TRL_EXT_CACHE to move the cache.") from error
            logger.warning(f"{self.path} is damaged, and will be computed again.")
            self.path.unlink(missing_ok=True)
            return self._transact(action, may_rebuild=False)


def _key(sequence: TokenSequence) -> bytes:
    return xxhash.xxh3_128_digest(sequence.tokens.tobytes() + sequence.scored.tobytes())


def _find(database: sqlite3.Connection, sequence: TokenSequence) -> np.ndarray | None:
    entry = database.execute("SELECT logps, checksum FROM scores WHERE key = ?", (_key(sequence),)).fetchone()
    return np.frombuffer(entry[0], "<f4") if entry and xxhash.xxh3_64_digest(entry[0]) == entry[1] else None
