"""Encode a whole data set once, into a file that is mapped rather than loaded."""

import json
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import xxhash
from filelock import FileLock
from tqdm.auto import tqdm

from trl_ext import __version__
from trl_ext.cache import cache_folder
from trl_ext.data.chat import ensure_chat_template
from trl_ext.data.encoding import EncodedRow, Encoder
from trl_ext.data.examples import CheckedRow, Reader, is_conversational
from trl_ext.data.problems import BadRows, RowError, count_rows
from trl_ext.data.sources import Source
from trl_ext.errors import is_main_process, logger
from trl_ext.sequences import Example, TokenSequence

BATCH = 512
SCHEMA = pa.schema(
    {"row": pa.int64(), "lengths": pa.list_(pa.int32()), "tokens": pa.list_(pa.int32()), "scored": pa.list_(pa.uint8())}
)

T = TypeVar("T")


@dataclass
class DataSummary:
    rows: int = 0  # kept
    tokens: int = 0
    scored_tokens: int = 0
    rows_cut: int = 0
    tokens_cut: int = 0
    notes: dict[str, int] = field(default_factory=Counter)

    def add(self, row: EncodedRow) -> None:
        self.rows += 1
        self.tokens += sum(map(len, row.sequences))
        self.scored_tokens += sum(sequence.num_scored for sequence in row.sequences)
        self.rows_cut += row.tokens_cut > 0
        self.tokens_cut += row.tokens_cut
        for note in row.notes:
            self.notes[note] += 1


class PreparedData:
    """Examples by index."""

    def __init__(self, path: Path, summary: DataSummary, conversational: bool) -> None:
        self.summary = summary
        self.conversational = conversational
        self.fingerprint = path.stem
        reader = pa.ipc.open_file(pa.memory_map(str(path)))
        self._batches = [reader.get_batch(number) for number in range(reader.num_record_batches)]

    def __len__(self) -> int:
        return self.summary.rows

    def __getitem__(self, index: int) -> Example:
        batch, place = divmod(range(len(self))[index], BATCH)
        row, *arrays = (column[place] for column in self._batches[batch].columns)
        lengths, tokens, scored = (array.values.to_numpy() for array in arrays)
        cuts = np.cumsum(lengths)[:-1]
        return Example(
            tuple(map(TokenSequence, np.split(tokens, cuts), np.split(scored.view(bool), cuts))), row.as_py()
        )


def prepare(source: Source, reader: Reader, encoder: Encoder, skip_bad_rows: bool = False) -> PreparedData:
    """Check every row, apply the rule on bad rows, and encode the rest unless the cache has them."""
    bad_rows, digest, good, conversational = BadRows(skip_bad_rows), xxhash.xxh3_128(), 0, False
    for row in reader.read(source, bad_rows):
        digest.update(ascii((row.number, row.values)).encode())
        good, conversational = good + 1, is_conversational(row.values)
    rows = good + bad_rows.count
    if good == 0:
        bad_rows.stop_if_too_many(source.name, rows)
    bad_rows.stop_if_malformed(source.name)
    if conversational:
        ensure_chat_template(encoder.tokenizer)
    digest.update(ascii((__version__, rows, encoder.options, _describe_tokenizer(encoder.tokenizer))).encode())
    path = cache_folder("tokens") / f"{digest.hexdigest()}.arrow"
    with FileLock(path.with_suffix(".lock")):
        record = _read_record(path)
        # Messages about bad rows name their source, so another source's will not do.
        if record is None or (record["bad_rows"]["count"] and record["source"] != source.name):
            record = _write(path, source, reader, encoder, good)
    bad_rows = BadRows(**record["bad_rows"] | {"skip": skip_bad_rows})
    summary = DataSummary(**record["summary"])
    bad_rows.stop_if_malformed(source.name)
    bad_rows.stop_if_too_many(source.name, rows)
    bad_rows.warn(source.name, rows)
    for note, count in summary.notes.items():
        logger.warning(f"In {count_rows(count)} of {source.name}, {note}.")
    return PreparedData(path, summary, conversational)


def encode_rows(
    rows: Iterable[CheckedRow], encoder: Encoder, bad_rows: BadRows, summary: DataSummary, batch: int = BATCH
) -> Iterator[Example]:
    for some in batched(rows, batch):
        for row, result in zip(some, encoder.encode([row.values for row in some]), strict=True):
            if isinstance(result, RowError):
                bad_rows.add(row.where, result)
            else:
                summary.add(result)
                yield Example(tuple(result.sequences), row.number)


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    iterator = iter(items)
    while batch := list(islice(iterator, size)):
        yield batch


def _write(path: Path, source: Source, reader: Reader, encoder: Encoder, total: int) -> dict[str, Any]:
    bad_rows, summary = BadRows(), DataSummary()
    quiet = not is_main_process()
    rows = tqdm(reader.read(source, bad_rows), "Tokenising", total, unit="row", delay=1, disable=quiet)
    partial = path.with_suffix(f".{os.getpid()}.partial")
    try:
        with pa.ipc.new_file(str(partial), SCHEMA) as writer:
            for examples in batched(encode_rows(rows, encoder, bad_rows, summary), BATCH):
                writer.write_batch(_record_batch(examples))
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    record = {
        "source": source.name,
        "summary": vars(summary),
        "bad_rows": asdict(bad_rows),
        "checksum": _checksum(path),
    }
    path.with_suffix(".json").write_text(json.dumps(record), encoding="utf-8")
    return record


def _record_batch(examples: list[Example]) -> pa.RecordBatch:
    sequences = [sequence for example in examples for sequence in example.sequences]
    lengths = [[len(sequence) for sequence in example.sequences] for example in examples]
    offsets = np.cumsum([0, *map(sum, lengths)], dtype=np.int32)
    tokens = pa.ListArray.from_arrays(offsets, np.concatenate([sequence.tokens for sequence in sequences]))
    scored = pa.ListArray.from_arrays(
        offsets, np.concatenate([sequence.scored for sequence in sequences]).view(np.uint8)
    )
    return pa.record_batch([[example.row for example in examples], lengths, tokens, scored], schema=SCHEMA)


def _read_record(path: Path) -> dict[str, Any] | None:
    try:
        record = json.loads(path.with_suffix(".json").read_bytes())
        return record if record["checksum"] == _checksum(path) else None
    except (OSError, ValueError, KeyError):
        return None


def _checksum(path: Path) -> str:
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()


def _describe_tokenizer(tokenizer: Any) -> Any:
    if tokenizer.is_fast:
        tokenizer("")  # a call resets the padding and truncation that the last one left in the backend
    rules = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else sorted(tokenizer.get_vocab().items())
    return (
        rules,
        tokenizer.chat_template,
        tokenizer.special_tokens_map,
        tokenizer.encode("a"),
        tokenizer.split_special_tokens,
    )
