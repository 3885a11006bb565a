"""Parquet and Arrow files."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from trl_ext.data.files import limits
from trl_ext.data.files.hints import Hints
from trl_ext.errors import InputError

BATCH = 256


def read_parquet(path: Path, hints: Hints) -> Iterator[Any]:
    import pyarrow.parquet

    with _naming(path), pyarrow.parquet.ParquetFile(path) as file:
        groups = (file.metadata.row_group(number) for number in range(file.num_row_groups))
        limits.check_unpacked(path, sum(group.total_byte_size for group in groups))
        yield from _rows(file.iter_batches(BATCH), path)


def read_arrow(path: Path, hints: Hints) -> Iterator[Any]:
    import pyarrow

    with _naming(path), pyarrow.memory_map(str(path)) as file:
        is_stream = file.read(6) != b"ARROW1"
        file.seek(0)
        reader = pyarrow.ipc.open_stream(file) if is_stream else pyarrow.ipc.open_file(file)
        yield from _rows(reader if is_stream else map(reader.get_batch, range(reader.num_record_batches)), path)


def _rows(batches: Any, path: Path) -> Iterator[Any]:
    for batch in batches:
        for start in range(0, len(batch), BATCH):
            part = batch.slice(start, BATCH)
            if part.nbytes > limits.ROW_SIZE and any(
                part.slice(row, 1).nbytes > limits.ROW_SIZE for row in range(len(part))
            ):
                raise limits.row_too_large(path)
            yield from part.to_pylist(maps_as_pydicts="strict")


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    import pyarrow

    try:
        yield
    except (pyarrow.ArrowException, KeyError) as error:
        raise InputError(f"Cannot read {path}: {error} Copy or export it again.") from error
