"""Encode rows into memory: a step's few, or prompts whose other columns are needed too."""

from collections.abc import Iterable, Iterator

import numpy as np
import xxhash

from trl_ext.data.encoding import Encoder
from trl_ext.data.examples import CheckedRow, Reader, is_conversational
from trl_ext.data.prepared import content_of, encode_rows
from trl_ext.data.problems import BadRows
from trl_ext.data.sources import Source
from trl_ext.data.summary import DataSummary
from trl_ext.sequences import Example


class HeldData(list[Example]):
    """Encoded examples in a list. Bad rows are dropped or refused as in `prepare`."""

    def __init__(
        self, source: Source, reader: Reader, encoder: Encoder, skip_bad_rows: bool, may_be_empty: bool = False
    ) -> None:
        self.summary, self.conversational = DataSummary(), False
        self._content, bad_rows = xxhash.xxh3_128(), BadRows(skip_bad_rows)
        super().__init__(
            encode_rows(self._fingerprinting(reader.read(source, bad_rows)), encoder, bad_rows, self.summary)
        )
        self.fingerprint = self._content.hexdigest()
        if self or bad_rows.count or not may_be_empty:
            bad_rows.judge(source.name, self.summary.lines + bad_rows.count)
        self.summary.warn(source.name)

    def shuffle(self, seed: int) -> None:
        """Into the order that `PreparedData.shuffle` gives."""
        self[:] = [self[index] for index in np.random.default_rng(seed).permutation(len(self))]

    def _fingerprinting(self, rows: Iterable[CheckedRow]) -> Iterator[CheckedRow]:
        for row in rows:
            self._content.update(content_of(row.values))
            self.conversational = is_conversational(row.values)
            yield row
