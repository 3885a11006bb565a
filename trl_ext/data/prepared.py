"""Encode a whole data set once, into a file that is mapped rather than loaded."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash
from filelock import FileLock
from tqdm.auto import tqdm

from trl_ext import __version__
from trl_ext.atomic_files import replacing
from trl_ext.cache import cache_folder
from trl_ext.cache_limit import mark_used
from trl_ext.checksums import checksum
from trl_ext.data.chat import ensure_chat_template
from trl_ext.data.collector import old_objects_unscanned
from trl_ext.data.encoding import Encoder
from trl_ext.data.examples import CheckedRow, Reader, is_conversational
from trl_ext.data.layouts import Row
from trl_ext.data.media_rows import row_media
from trl_ext.data.problems import BadRows
from trl_ext.data.sources import Source
from trl_ext.data.summary import DataSummary
from trl_ext.data.system_prompt import with_system_prompt
from trl_ext.data.tokenised import MASK, without_padding
from trl_ext.errors import is_main_process, logger
from trl_ext.sequences import Example, TokenSequence, attachments_from, batched

BATCH = 512
TOKENS_VERSION = 2  # raise it whenever the same rows and settings would give other tokens
SCHEMA = pa.schema(
    {
        "row": pa.int64(),
        "numbers": pa.list_(pa.float64()),
        "lengths": pa.list_(pa.int32()),
        "tokens": pa.list_(pa.int32()),
        "scored": pa.list_(pa.uint8()),
        "media": pa.list_(pa.string()),
    }
)


class PreparedData:
    """Encoded examples, read by index from a memory-mapped Arrow file."""

    def __init__(self, path: Path, summary: DataSummary, conversational: bool, fingerprint: str) -> None:
        self.summary = summary
        self.conversational = conversational
        self.fingerprint = fingerprint  # of the good rows, before tokenising
        self._order: range | np.ndarray = range(summary.rows)
        reader = pa.ipc.open_file(pa.memory_map(str(path)))
        self._batches = [_Columns.of(reader.get_batch(number)) for number in range(reader.num_record_batches)]

    def shuffle(self, seed: int) -> None:
        """Shuffle into the order that `datasets.Dataset.shuffle` gives for this seed."""
        self._order = np.random.default_rng(seed).permutation(len(self))

    def arrays(self) -> Iterator[np.ndarray]:
        """The lengths, tokens and loss masks, in the file's order."""
        return (array for batch in self._batches for array in (batch.lengths, batch.tokens, batch.scored))

    def __len__(self) -> int:
        return self.summary.rows

    def __getitem__(self, index: int) -> Example:
        batch, index_in_batch = divmod(int(self._order[index]), BATCH)
        return self._batches[batch].example(index_in_batch)


class _Columns(NamedTuple):
    """A batch of the file as numpy views, since each of Arrow's own scalars takes microseconds to make."""

    rows: np.ndarray
    number_bounds: np.ndarray
    numbers: np.ndarray
    sequence_bounds: np.ndarray
    lengths: np.ndarray
    token_bounds: np.ndarray
    tokens: np.ndarray
    scored: np.ndarray
    media: pa.Array | None

    @classmethod
    def of(cls, batch: pa.RecordBatch) -> "_Columns":
        rows, numbers, lengths, tokens, scored, media = batch.columns
        lists = (part.to_numpy() for column in (numbers, lengths, tokens) for part in (column.offsets, column.values))
        attachments = media.values if media.values.null_count < len(media.values) else None
        return cls._make([rows.to_numpy(), *lists, scored.values.to_numpy().view(bool), attachments])

    def example(self, index: int) -> Example:
        start, sequences = self.token_bounds.item(index), []
        for number in range(self.sequence_bounds.item(index), self.sequence_bounds.item(index + 1)):
            end = start + self.lengths.item(number)
            media = () if self.media is None else attachments_from(self.media[number].as_py())
            sequences.append(TokenSequence(self.tokens[start:end], self.scored[start:end], media))
            start = end
        numbers = self.numbers[self.number_bounds.item(index) : self.number_bounds.item(index + 1)]
        return Example(tuple(sequences), self.rows.item(index), tuple(numbers.tolist()))


def prepare(source: Source, reader: Reader, encoder: Encoder, skip_bad_rows: bool = False) -> PreparedData:
    """Check every row, apply the rule on bad rows, and encode the rest unless the cache has them."""
    survey = _survey(source, reader, BadRows(skip_bad_rows))
    if conversational := is_conversational(survey.last):
        ensure_chat_template(encoder.tokenizer)
    elif "prompt" in survey.last and encoder.tokenizer.chat_template:
        logger.info(f"{source.name} is plain text, so the chat template is not used. `as_chat` would make turns of it.")
    path = _cache_path(source.name, survey, encoder)
    for suffix in (".arrow", ".json", ".lock"):
        mark_used(path.with_suffix(suffix))
    with FileLock(path.with_suffix(".lock")), old_objects_unscanned():
        record = _read_record(path) or _write(path, source, reader, encoder, survey.good)
    bad_rows = BadRows(**record["bad_rows"] | {"skip": skip_bad_rows})
    summary = DataSummary(**record["summary"])
    bad_rows.judge(source.name, survey.good + survey.bad_rows.count)
    summary.warn(source.name)
    return PreparedData(path, summary, conversational, survey.content)


class _Survey(NamedTuple):
    """The result of checking all rows. Its `repr` is part of the cache key, field names included."""

    good: int
    bad_rows: BadRows
    last: Row
    content: str  # a hash of the good rows
    places: str  # a hash of their row numbers, their padding and their media's paths


def content_of(values: Row) -> bytes:
    """What a fingerprint takes of a row. Saved runs resume on fingerprints that have no attention mask."""
    return ascii({name: value for name, value in values.items() if name != MASK}).encode()


def _survey(source: Source, reader: Reader, bad_rows: BadRows) -> _Survey:
    good, content, places = 0, xxhash.xxh3_128(), xxhash.xxh3_128()
    for row in _with_progress(reader.read(source, bad_rows), "Checking"):
        content.update(content_of(row.values))
        places.update(b"%d " % row.number)
        places.update(bytes(row.values.get(MASK, ())))
        for item in row_media(row.values):
            places.update(ascii(item.path).encode())
        good += 1
    if good == 0:
        bad_rows.stop_if_too_many(source.name, bad_rows.count)
    bad_rows.stop_if_malformed(source.name)
    return _Survey(good, bad_rows, row.values, content.hexdigest(), places.hexdigest())


def _cache_path(name: str, survey: _Survey, encoder: Encoder) -> Path:
    """The messages about bad rows are cached too, so all that they mention is part of the key."""
    key = __version__, TOKENS_VERSION, SCHEMA.names, name, survey, describe_encoder(encoder)
    return cache_folder("tokens") / f"{xxhash.xxh3_128_hexdigest(ascii(key).encode())}.arrow"


def encode_rows(
    rows: Iterable[CheckedRow], encoder: Encoder, bad_rows: BadRows, summary: DataSummary, batch: int = BATCH
) -> Iterator[Example]:
    for row, encoded in encoder.encode_checked(rows, bad_rows, batch):
        summary.add(encoded)
        fields = None
        if encoder.options.keep_fields:  # rewards and rollout functions get the prompt that the model gets
            fields = row.columns | with_system_prompt(without_padding(row.values), encoder.options.system_prompt)
        yield Example(tuple(encoded.sequences), row.number, row.values.get("numbers", ()), fields=fields)


def _with_progress(rows: Iterable[CheckedRow], action: str, total: int | None = None) -> Iterable[CheckedRow]:
    return tqdm(rows, action, total, unit=" rows", delay=1, disable=not is_main_process())


def _write(path: Path, source: Source, reader: Reader, encoder: Encoder, total: int) -> dict[str, Any]:
    bad_rows, summary = BadRows(), DataSummary()
    rows = _with_progress(reader.read(source, bad_rows), "Tokenising", total)
    # Given a name instead of a file, the writer would leave it open, and Windows could not rename it.
    with (
        replacing(path, sync=False) as partial,
        pa.OSFile(str(partial), "wb") as file,
        pa.ipc.new_file(file, SCHEMA) as writer,
    ):
        for examples in batched(encode_rows(rows, encoder, bad_rows, summary), BATCH):
            writer.write_batch(_record_batch(examples))
    record = {
        "summary": vars(summary),
        "bad_rows": asdict(bad_rows),
        "checksum": checksum(path),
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
    media = [
        [json.dumps(sequence.media) if sequence.media else None for sequence in example.sequences]
        for example in examples
    ]
    rows, numbers = [example.row for example in examples], [example.numbers for example in examples]
    return pa.record_batch([rows, numbers, lengths, tokens, scored, media], schema=SCHEMA)


def _read_record(path: Path) -> dict[str, Any] | None:
    try:
        record = json.loads(path.with_suffix(".json").read_bytes())
        return record if record["checksum"] == checksum(path) else None
    except (OSError, ValueError, KeyError):
        return None


def describe_encoder(encoder: Encoder) -> dict[str, Any]:
    """What decides the tokens of a row, as JSON values under the names that users know."""
    options = {name: value for name, value in vars(encoder.options).items() if name != "keep_fields"}
    hashed = {
        "chat_template": encoder.tokenizer.chat_template,
        "tokenizer": _describe_tokenizer(encoder.tokenizer),
        "processor": (type(encoder).__name__, encoder.media and encoder.media.identity()),
    }
    return options | {name: xxhash.xxh3_128_hexdigest(ascii(value).encode()) for name, value in hashed.items()}


def _describe_tokenizer(tokenizer: Any) -> Any:
    if tokenizer.is_fast:
        tokenizer("")  # a call resets the padding and truncation that the last one left in the backend
    rules = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else sorted(tokenizer.get_vocab().items())
    special = sorted((name, str(token)) for name, token in tokenizer.special_tokens_map.items())
    return rules, special, tokenizer.encode("a"), tokenizer.split_special_tokens
