"""Encode an iterable data set as it is read."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import xxhash

from trl_ext.data.chat import ensure_chat_template
from trl_ext.data.encoding import Encoder
from trl_ext.data.examples import Reader, is_conversational
from trl_ext.data.prepared import content_of, encode_rows
from trl_ext.data.problems import BadRows
from trl_ext.data.sources import Source
from trl_ext.data.summary import DataSummary
from trl_ext.errors import logger
from trl_ext.sequences import Example

# The share of bad rows is judged once it means something, or at the end of the stream.
ROWS_BEFORE_JUDGING = 200
BATCH = 64


@dataclass
class StreamedData:
    source: Source
    reader: Reader
    encoder: Encoder
    skip_bad_rows: bool = False
    fingerprint = None

    def __post_init__(self) -> None:
        self.summary = DataSummary()  # of the rows read so far in this pass
        self._warned = 0
        self._noted: set[str] = set()
        self.set_epoch(0)
        first = next(self.reader.read(self.source, BadRows()), None)
        self.conversational = first is not None and is_conversational(first.values)
        self.first_row = xxhash.xxh3_128_hexdigest(content_of(first.values) if first else b"None")
        if self.conversational:
            ensure_chat_template(self.encoder.tokenizer)
        list(islice(self, 1))  # so that a fault in the first rows is found before any training

    def set_epoch(self, epoch: int) -> None:
        self.source.set_epoch(epoch)

    def __iter__(self) -> Iterator[Example]:
        bad_rows = BadRows(self.skip_bad_rows)
        self.summary = summary = DataSummary()
        for example in encode_rows(self.reader.read(self.source, bad_rows), self.encoder, bad_rows, summary, BATCH):
            self._judge(bad_rows, summary, at_end=False)
            yield example
        self._judge(bad_rows, summary, at_end=True)

    def _judge(self, bad_rows: BadRows, summary: DataSummary, at_end: bool) -> None:
        rows = summary.lines + bad_rows.count
        bad_rows.stop_if_malformed(self.source.name)
        if at_end or rows >= ROWS_BEFORE_JUDGING:
            bad_rows.stop_if_too_many(self.source.name, rows)
        if bad_rows.count > (self._warned if at_end else 2 * self._warned):
            self._warned = bad_rows.count
            bad_rows.warn(self.source.name, rows)
        for note in summary.notes.keys() - self._noted:
            self._noted.add(note)
            logger.warning(f"In {self.source.name}, {note}.")
