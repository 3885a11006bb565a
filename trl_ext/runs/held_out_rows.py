"""Where a run's held-out rows are. The record has their numbers and a checksum, and none of their content."""

import glob
import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import xxhash

from trl_ext.data.convert import checked_rows
from trl_ext.data.examples import guess_task
from trl_ext.data.media_cells import ROOT_VARIABLE
from trl_ext.data.media_rows import for_a_file
from trl_ext.data.portions import with_columns
from trl_ext.data.problems import BadRows
from trl_ext.data.sources import BUILDERS, RawRow, Source, load_dataset
from trl_ext.errors import InputError, logger
from trl_ext.runs.files import read_versioned, write_versioned

# It has local paths. `Trainer` pushes no file that starts with an underscore, except within a checkpoint.
HELD_OUT_ROWS, FORMAT_VERSION = "_held_out_rows.json", 1
NAME_THEM = "Name the rows to measure with `dataset_name`; any that it was trained on are left out."


class NoHeldOutRows(InputError):
    """The model has no record of any that could be opened."""


@dataclass(frozen=True)
class HeldOutPart:
    """Rows of one source. Without `rows`, it is the test split of the training data, which the run did not read."""

    opened: dict[str, Any] | None  # as `Source.opened`
    folder: str = ""  # which relative names began in
    columns: dict[str, str] | None = None
    as_chat: bool = False
    task: str | None = None
    rows: list[int] | None = None  # counted from 1
    checksum: str | None = None

    @classmethod
    def of(cls, source: Source, lines: Collection[tuple[str, int]], task: str | None) -> "HeldOutPart":
        """`lines` has each row's file and its number in it. A reader's own count may be of the parts of rows."""
        if source.opened is None:
            return cls(None)
        numbers: list[int] = []

        def rows() -> Iterator[RawRow]:
            for number, row in enumerate(source.rows(), 1):
                if row[:2] in lines:
                    numbers.append(number)
                    yield row

        checksum = _checksum(replace(source, rows=rows))
        return cls(source.opened, str(Path.cwd()), dict(source.columns), source.as_chat, task, numbers, checksum)

    @classmethod
    def test_split_of(cls, source: Source, task: str | None) -> "HeldOutPart":
        assert source.opened
        return cls(source.opened | {"split": "test"}, str(Path.cwd()), dict(source.columns), source.as_chat, task)

    def open(self, allow_media_urls: bool) -> Source:
        if self.opened is None:
            raise NoHeldOutRows(
                "The run's held-out rows were an object in memory, or were made by a `formatting_func`, "
                f"and are in no known file. {NAME_THEM}"
            )
        options = self._placed(self.opened)
        if _leaves_the_workspace(options):
            raise InputError(f"The run's held-out rows are outside the server's workspace. {NAME_THEM}")
        selected = options.pop("selected", None)
        try:
            source = load_dataset(
                **options, columns=self.columns, as_chat=self.as_chat, allow_media_urls=allow_media_urls
            )
            source = with_columns(source, selected) if selected else source
        except InputError as error:
            if self.rows is None:
                raise NoHeldOutRows(
                    f"The run held no rows out, and its data gives no test split. {NAME_THEM}"
                ) from None
            raise InputError(f"The run's held-out rows cannot be opened: {error} {NAME_THEM}") from None
        if self.rows is None:
            logger.info(f"The run evaluated on no rows, so this takes the test split of {source.name}.")
            return source
        source = _only(source, self.rows)
        if _checksum(source) != self.checksum:
            raise InputError(f"{source.name} has changed since the run held rows of it out. Restore it. {NAME_THEM}")
        logger.info(f"Measuring on the {len(self.rows):,} rows of {source.name} that the run held out.")
        return source

    def _placed(self, opened: dict[str, Any]) -> dict[str, Any]:
        """Relative names lead from the folder that the run began in, or from here if the project has moved."""
        path = Path(self.folder) / Path(opened["name"]).expanduser()
        if opened["name"] in BUILDERS and (opened.get("data_files") or opened.get("data_dir")):
            path = Path(self.folder) / Path(opened.get("data_dir") or "").expanduser()
            return opened | ({"data_dir": str(path)} if path.is_dir() else {})
        is_there = path.exists() or glob.glob(str(path), recursive=True)  # noqa: PTH207 (the pattern is absolute)
        return opened | ({"name": str(path)} if is_there else {})


def write_held_out(folder: Path, parts: list[HeldOutPart]) -> None:
    write_versioned(folder / HELD_OUT_ROWS, FORMAT_VERSION, {"parts": list(map(vars, parts))})


def find_held_out(folder: Path, allow_media_urls: bool = False) -> tuple[Source, str]:
    """The rows that were held out from the model saved in `folder`, and the task to read them for."""
    if not (stored := read_versioned(folder / HELD_OUT_ROWS, FORMAT_VERSION)):
        raise NoHeldOutRows(
            f"{folder} has no record of held-out rows, as an earlier release or another tool saved it. {NAME_THEM}"
        )
    try:
        parts = [HeldOutPart(**part) for part in stored["parts"]]
    except (LookupError, TypeError):
        raise InputError(f"{folder / HELD_OUT_ROWS} is damaged. {NAME_THEM}") from None
    if not parts:
        raise NoHeldOutRows(f"The run held no rows out, as `eval_split` would have. {NAME_THEM}")
    sources = [part.open(allow_media_urls) for part in parts]
    task = parts[0].task or guess_task(sources[0])
    return sources[0] if len(sources) == 1 else _joined(sources, task), task


def _leaves_the_workspace(opened: dict[str, Any]) -> bool:
    """In a server's job, a run that was trained elsewhere may not lead to files that a request could not name."""
    if not (root := os.environ.get(ROOT_VARIABLE)):
        return False
    # Links are not followed, as the operator may link data into `inputs`.
    path = Path(os.path.normpath(Path(opened["name"]).expanduser().absolute()))
    return bool(opened.get("data_files") or opened.get("data_dir")) or not path.is_relative_to(root)


def _only(source: Source, numbers: Collection[int]) -> Source:
    wanted = set(numbers)

    def rows() -> Iterator[RawRow]:
        first = islice(source.rows(), max(wanted, default=0))
        return (row for number, row in enumerate(first, 1) if number in wanted)

    return replace(source, rows=rows)


def _checksum(source: Source) -> str:
    digest = xxhash.xxh3_128()
    for _, _, raw in source.rows():
        digest.update(ascii(raw).encode())
    return digest.hexdigest()


def _joined(sources: list[Source], task: str) -> Source:
    """Each may have a layout of its own, so the rows are joined in TRL's."""
    bad_rows = BadRows()
    rows = [
        (row.file, row.number_in_file, for_a_file(row.values) | row.columns)
        for source in sources
        for row in checked_rows(task, source, bad_rows)
    ]
    bad_rows.judge("the held-out rows", len(rows) + bad_rows.count)
    return Source("the held-out rows", lambda: iter(rows))
