"""Where rows come from: files, folders, the Hub, or objects in memory."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trl_ext.data.problems import RowError
from trl_ext.errors import InputError


@dataclass(frozen=True)
class Source:
    """Rows that can be read any number of times. A row that cannot be parsed comes as a `RowError`."""

    name: str
    rows: Callable[[], Iterator[tuple[str, Any]]]  # each row, after the words that locate it
    is_stream: bool = False
    set_epoch: Callable[[int], None] = lambda epoch: None


def load_dataset(
    name: str | Path, *, config: str | None = None, split: str = "train", streaming: bool = False
) -> Source:
    """Open a JSON, JSONL or parquet file, a folder with a file named after `split`, or a data set on the Hub."""
    path = Path(name).expanduser()
    if path.is_dir():
        found = [file for suffix in READERS if (file := path / f"{split}{suffix}").exists()]
        if not found:
            raise InputError(f"{path} has no file for the split `{split}`, such as {split}.jsonl.")
        path = found[0]
    if path.is_file():
        if path.suffix not in READERS:
            raise InputError(f"Cannot read {path}. The formats are {', '.join(READERS)}.")
        return Source(str(path), lambda: _numbered(path.name, READERS[path.suffix](path)), streaming)
    if path.suffix in READERS:
        raise InputError(f"There is no file {path}.")
    import datasets

    try:
        return as_source(datasets.load_dataset(str(name), config, split=split, streaming=streaming), str(name))
    except Exception as error:
        raise InputError(f"`{name}` is not a file or folder, and loading it from the Hub failed: {error}") from error


def as_source(dataset: Any, name: str) -> Source:
    """Accept what a trainer may be given as a data set."""
    if isinstance(dataset, Source):
        return dataset
    if isinstance(dataset, str | Path):
        return load_dataset(dataset)
    if isinstance(dataset, dict):
        raise InputError(f"{name} holds several splits ({', '.join(dataset)}). Pass one of them.")
    if isinstance(dataset, Iterator) or not (hasattr(dataset, "__iter__") or hasattr(dataset, "__getitem__")):
        raise InputError(
            f"{name} must be a Dataset, an IterableDataset, a list or a path, not {type(dataset).__name__}."
        )
    set_epoch = getattr(dataset, "set_epoch", lambda epoch: None)
    if hasattr(dataset, "format") and dataset.format["type"] not in (None, "custom"):
        dataset = dataset.with_format(None)
    return Source(name, lambda: _numbered(name, iter(dataset)), not hasattr(dataset, "__len__"), set_epoch)


def _numbered(name: str, rows: Iterator[Any]) -> Iterator[tuple[str, Any]]:
    return ((f"{name}, row {number}", row) for number, row in enumerate(rows, 1))


def _read_jsonl(path: Path) -> Iterator[Any]:
    with path.open("rb") as lines:
        for line in filter(bytes.strip, lines):
            try:
                yield json.loads(line)
            except ValueError as error:
                yield RowError(f"it is not valid JSON ({error})")


def _read_json(path: Path) -> Iterator[Any]:
    try:
        rows = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    yield from rows if isinstance(rows, list) else [rows]


def _read_parquet(path: Path) -> Iterator[Any]:
    import pyarrow.parquet

    for batch in pyarrow.parquet.ParquetFile(path).iter_batches(1024):
        yield from batch.to_pylist()


READERS = {".jsonl": _read_jsonl, ".json": _read_json, ".parquet": _read_parquet}
