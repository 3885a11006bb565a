"""Excel workbooks. A number is read as the text that the sheet shows."""

import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

from trl_ext.data.files import limits
from trl_ext.data.files.hints import Hints
from trl_ext.data.files.tables import HEADER_WITHIN, Cells, header_score, named_rows
from trl_ext.errors import InputError

DIGITS = re.compile(r"(#,##)?(0+)(?:\.(0+))?(%?)")
ESCAPED = re.compile(r"_x(000[0-9A-Fa-f]|001[0-9A-Fa-f])_")  # how a workbook stores a control character


class SpreadsheetError:
    """A cell such as #N/A. It is no text, so a row that needs it is named."""

    def __str__(self) -> str:
        return "#ERROR"


def read_workbook(path: Path, hints: Hints) -> Iterator[Any]:
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            limits.check_unpacked(path, sum(member.file_size for member in archive.infolist()))
        with path.open("rb") as file:
            with warnings.catch_warnings(action="ignore"):  # about styles and extensions, which are not read
                workbook = openpyxl.load_workbook(file, read_only=True, data_only=True)
            with closing(workbook):
                yield from named_rows(
                    _cells(_choose_sheet(workbook, path, hints)), str(path), hints, omits_empty_cells=True
                )
    except InputError:
        raise
    except Exception as error:  # openpyxl passes on whatever its zip and XML parsers raise
        raise InputError(
            f"Cannot read {path} as a workbook ({error}). Save it again as .xlsx, with no password."
        ) from error


def _choose_sheet(workbook: Any, path: Path, hints: Hints) -> Any:
    sheets = {sheet.title: sheet for sheet in workbook.worksheets}
    if hints.sheet:
        if hints.sheet not in sheets:
            raise InputError(f"{path} has no sheet `{hints.sheet}`. Its sheets are {', '.join(sheets)}.")
        return sheets[hints.sheet]
    known = {
        title: max((header_score(cells, hints)[0] for cells in islice(_cells(sheet), HEADER_WITHIN)), default=0)
        for title, sheet in sheets.items()
    }
    title, *others = (title for title in known if known[title] == max(known.values()))
    if others and known[title]:
        hints.warn(f"{path} has data on several sheets, and only `{title}` is read. Give another's name as the split.")
    return sheets[title]


def _cells(sheet: Any) -> Iterator[Cells]:
    sheet.reset_dimensions()  # some programs record too few rows
    return ([_shown(cell) for cell in row] for row in sheet.iter_rows())


def _shown(cell: Any) -> Any:
    value = cell.value
    if value is None:
        return ""
    if cell.data_type == "e":
        return SpreadsheetError()
    if isinstance(value, str):
        return ESCAPED.sub(lambda match: chr(int(match[1], 16)), value)
    if isinstance(value, bool):
        return str(value).upper()
    if not isinstance(value, int | float):
        return value  # a date, which Excel may have made out of `1/2`, and so is not passed off as text
    if not (pattern := DIGITS.fullmatch(cell.number_format)):
        return str(value) if isinstance(value, int) else f"{value:.15g}"
    grouped, whole, decimals, percent = pattern.groups("")
    width = len(whole) + (len(decimals) + 1 if decimals else 0)
    return f"{value * (100 if percent else 1):0{width}{',' if grouped else ''}.{len(decimals)}f}{percent}"
