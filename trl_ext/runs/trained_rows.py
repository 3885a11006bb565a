"""The rows that a saved model was trained on, as a hash of each prompt."""

from array import array
from base64 import b64decode, b64encode
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import xxhash

from trl_ext.data.holdout import prompt_key, prompt_keys
from trl_ext.data.layouts import Row
from trl_ext.errors import InputError
from trl_ext.runs.checkpoints import SEAL
from trl_ext.runs.files import read_versioned, write_versioned

# `Trainer` pushes no file that starts with an underscore. With this one, anyone could test a guess at the data.
TRAINED_ROWS, FORMAT_VERSION = "_trained_rows.json", 1
KEY = np.dtype("<u8")


class TrainedRows:
    """A set of prompts, as hashes of 8 bytes. `has_gaps` is true if some of the training left no record of its rows."""

    def __init__(self, rows: Iterable[Row] = (), has_gaps: bool = False) -> None:
        self.has_gaps = has_gaps
        self._sorted, self._added = np.empty(0, KEY), array("Q")
        for row in rows:
            self.add(row)

    @classmethod
    def read(cls, folder: Path) -> "TrainedRows":
        """The rows of the model saved in `folder`. The set is empty for a model that trl-ext did not train."""
        if not (stored := read_versioned(folder / TRAINED_ROWS, FORMAT_VERSION)):
            return cls(has_gaps=(folder / "run.json").exists() or (folder / SEAL).exists())
        if stored.get("checksum") != _checksum(stored.get("prompts", "")):
            raise InputError(f"{folder / TRAINED_ROWS} is damaged. Restore it, or delete it to go on without it.")
        rows = cls(has_gaps=stored["has_gaps"])
        rows._sorted = np.frombuffer(b64decode(stored["prompts"]), KEY)
        return rows

    def write(self, folder: Path) -> None:
        prompts = b64encode(self._keys().tobytes()).decode()
        values = {"has_gaps": self.has_gaps, "checksum": _checksum(prompts), "prompts": prompts}
        write_versioned(folder / TRAINED_ROWS, FORMAT_VERSION, values)

    def add(self, row: Row) -> None:
        self._added.extend(prompt_keys(row))

    def update(self, other: "TrainedRows") -> None:
        self._added.frombytes(other._keys().astype(np.uint64).tobytes())
        self.has_gaps |= other.has_gaps

    def count(self, keys: Sequence[int]) -> int:
        """How many of `keys`, which come from `prompt_key`, are in the set."""
        known, asked = self._keys(), np.array(keys, dtype=KEY)
        return int(np.count_nonzero(known.searchsorted(asked, "right") - known.searchsorted(asked)))

    def __contains__(self, row: Row) -> bool:
        return bool(self.count([prompt_key(row)]))

    def __len__(self) -> int:
        return len(self._keys())

    def _keys(self) -> np.ndarray:
        """The distinct keys, sorted. New keys wait in `_added` until they are needed, so that adding stays cheap."""
        if self._added:
            keys = np.sort(np.concatenate([self._sorted, np.array(self._added, dtype=KEY)]))
            self._sorted, self._added = keys[np.append(True, keys[1:] != keys[:-1])], array("Q")
        return self._sorted


def _checksum(text: str) -> str:
    return xxhash.xxh3_64_hexdigest(text.encode())
