"""Excel workbooks, and which of their sheets hold a split."""

import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

from trl_ext.data.files import limits
from trl_ext.data.files.hints import Hints
from trl_ext.data.files.sheets import cells_of, first_cells
from trl_ext.data.files.tables import HEADER_WITHIN, header_score, named_rows
from trl_ext.data.split_names import SPLITS, NoSuchSplit, SplitNames
from trl_ext.errors import InputError

NAME_ONE = "Name the sheet to read with `--split`, or in training with `--dataset_train_split`."


def read_workbook(path: Path, hints: Hints) -> Iterator[Any]:
    with _opened(path) as workbook:
        for title in _choose_sheets(workbook, path, hints):
            name = f"{path}, sheet `{title}`" if len(workbook.worksheets) > 1 else str(path)
            yield from named_rows(cells_of(workbook[title], name), name, hints, omits_empty_cells=True)


def has_split_sheets(path: Path) -> bool:
    with _opened(path) as workbook:
        titles = [sheet.title for sheet in workbook.worksheets if sheet.sheet_state == "visible"]
    return len(titles) > 1 and not {"train", "test"}.isdisjoint(SplitNames(titles).splits.values())


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            limits.check_unpacked_xml(path, sum(member.file_size for member in archive.infolist()))
        with path.open("rb") as file:
            with warnings.catch_warnings(action="ignore"):  # about styles and extensions, which are not read
                workbook = openpyxl.load_workbook(file, read_only=True, data_only=True)
            with closing(workbook):
                yield workbook
    except InputError:
        raise
    except Exception as error:  # openpyxl passes on whatever its zip and XML parsers raise
        raise InputError(
            f"Cannot read {path} as a workbook ({error}). Save it again as .xlsx, with no password."
        ) from error


def _choose_sheets(workbook: Any, path: Path, hints: Hints) -> list[str]:
    titles, split = [sheet.title for sheet in workbook.worksheets], hints.sheet or hints.split
    exact = [title for title in titles if title.casefold() == split.casefold()]
    if hints.sheet and exact:
        return exact
    known = _known_columns(workbook, path, hints)
    tables = [title for title in known if known[title] or SPLITS.get(title.lower())] or list(known)
    names = SplitNames(tables)
    chosen = [title for title in exact if title in tables] or (names.named(split) if split.lower() in SPLITS else [])
    if not chosen and hints.sheet:
        raise NoSuchSplit(f"{path} has no sheet `{hints.sheet}`. Its sheets are {', '.join(titles)}.")
    if not chosen:
        # The sheet with the most known columns, unless that is a guess among several or passes over a hidden `train`.
        chosen = [title for title in tables if known[title] == max(known.values())]
        if len(tables) > 1:
            chosen = [title for title in chosen if not names.is_held_out(title)]
        if len(titles) > 1 and (len(chosen) != 1 or exact or (names.unclear and len(tables) > 1)):
            raise InputError(
                f"{path} has the sheets {', '.join(titles)}, and it is not clear which to read. {NAME_ONE}"
            )
    others = [title for title in tables if title not in chosen and not names.is_held_out(title)]
    if others and not hints.sheet:
        hints.warn(f"Of the sheets of {path}, these are not read: {', '.join(others)}.")
    return chosen


def _known_columns(workbook: Any, path: Path, hints: Hints) -> dict[str, int]:
    """How many known column names each sheet has. Hidden and empty sheets are left out."""
    known = {}
    for sheet in workbook.worksheets:
        if sheet.sheet_state == "visible" and (rows := list(islice(first_cells(sheet, str(path)), HEADER_WITHIN))):
            known[sheet.title] = max(header_score(cells, hints)[0] for cells in rows)
    return known
