"""Read a file's rows, whatever its format. A row that cannot be parsed comes as a `RowError` in its place."""

import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from trl_ext.data.files.arrow import read_arrow, read_parquet
from trl_ext.data.files.delimited import read_delimited
from trl_ext.data.files.hints import Hints
from trl_ext.data.files.json_rows import read_json
from trl_ext.data.files.text import format_of, read_text
from trl_ext.data.files.workbook import read_workbook
from trl_ext.errors import InputError

__all__ = ["READERS", "Hints", "format_of", "read_file"]

READERS: dict[str, Callable[[Path, Hints], Iterator[Any]]] = {
    ".jsonl": read_json,
    ".ndjson": read_json,
    ".json": read_json,
    ".csv": read_delimited,
    ".tsv": read_delimited,
    ".xlsx": read_workbook,
    ".parquet": read_parquet,
    ".arrow": read_arrow,
    ".txt": read_text,
    ".md": read_text,
}


def read_file(path: Path, hints: Hints) -> Iterator[Any]:
    try:
        yield from READERS[format_of(path)](path, hints)
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        raise InputError(f"Cannot read {path}: {error}. Copy or export it again.") from error
