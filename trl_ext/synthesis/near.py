"""Find texts that nearly repeat an earlier one, by MinHash. The index is on disk, so memory stays level."""

import sqlite3

import numpy as np
import xxhash

from trl_ext.synthesis.terms import runs_of, terms_of

BANDS, BAND_SIZE = 20, 4
_FACTORS = np.random.default_rng(0).integers(2**63, size=(BANDS * BAND_SIZE, 1), dtype=np.uint64) * 2 + 1


class NearIndex:
    def __init__(self) -> None:
        self._database = sqlite3.connect("")  # a temporary file
        self._database.execute("CREATE TABLE texts (shingles BLOB)")
        self._database.execute("CREATE TABLE bands (key INTEGER PRIMARY KEY, text INTEGER)")

    def similarity(self, text: str, scope: str = "") -> float:
        """The highest Jaccard similarity, in words and pairs of words, to a text that was added in this scope."""
        shingles, keys = _sketch(text, scope)
        placeholders = ",".join(["?"] * BANDS)
        query = f"SELECT shingles FROM texts WHERE rowid IN (SELECT text FROM bands WHERE key IN ({placeholders}))"
        own = set(shingles.tolist())
        others = (set(np.frombuffer(blob, np.uint64).tolist()) for (blob,) in self._database.execute(query, keys))
        return max((len(own & other) / len(own | other) for other in others), default=0.0)

    def add(self, text: str, scope: str = "") -> None:
        """Index `text`. Each band keeps only its first text, or all texts from one template would be compared."""
        shingles, keys = _sketch(text, scope)
        number = self._database.execute("INSERT INTO texts VALUES (?)", [shingles.tobytes()]).lastrowid
        self._database.executemany("INSERT OR IGNORE INTO bands VALUES (?, ?)", [(key, number) for key in keys])


def _sketch(text: str, scope: str) -> tuple[np.ndarray, list[int]]:
    """The hashes of a text's shingles, and its band keys.

    The last key hashes all shingles, to find any exact repeat.
    """
    terms = terms_of(text) or [text]
    parts = sorted({*terms, *runs_of(terms, 2)})
    shingles = np.array([xxhash.xxh3_64_intdigest(ascii((scope, part)).encode()) for part in parts], dtype=np.uint64)
    *bands, _ = (_FACTORS * shingles).min(axis=1).reshape(BANDS, BAND_SIZE)
    return shingles, [xxhash.xxh3_64_intdigest(band.tobytes()) // 2 for band in [*bands, shingles]]
