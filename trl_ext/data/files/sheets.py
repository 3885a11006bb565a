"""The cells of one sheet of a workbook, each as the text that the sheet shows."""

import re
from collections.abc import Iterator
from typing import Any
from xml.parsers import expat

from trl_ext.data.files import limits
from trl_ext.data.files.number_formats import UnknownFormat, shown
from trl_ext.data.files.tables import Cells
from trl_ext.errors import InputError

ESCAPED = re.compile(r"_x(000[0-9A-Fa-f]|001[0-9A-Fa-f])_")  # how a workbook stores a control character
LAST_ROW = 2**20  # of any sheet


class SpreadsheetError:
    """A cell such as #N/A. It is no text, so a row that needs it is named."""

    def __str__(self) -> str:
        return "#ERROR"


class Survey:
    """What openpyxl does not tell of a sheet that it streams: which cells are merged, and which hold formulas."""

    def __init__(self, sheet: Any) -> None:
        self.formulas: set[str] = set()
        self.merged: list[str] = []
        self._cell = ""
        parser = expat.ParserCreate()
        parser.StartElementHandler = self._note
        with sheet._get_source() as file:
            parser.ParseFile(file)

    def _note(self, tag: str, attributes: dict[str, str]) -> None:
        match tag.rpartition(":")[2]:
            case "c":
                self._cell = attributes.get("r", "")
            case "f":
                self.formulas.add(self._cell)
            case "mergeCell":
                self.merged.append(attributes["ref"])


def cells_of(sheet: Any, name: str) -> Iterator[tuple[int, Cells]]:
    """Yield the number and cells of each filled row. A cell that is merged over several rows is repeated in each."""
    from openpyxl.utils import range_boundaries

    survey, spans = Survey(sheet), {}
    for left, top, _, bottom in map(range_boundaries, survey.merged):
        spans[top, left] = bottom
    above: dict[int, tuple[int, Any]] = {}  # by column: the last row of a merged cell, and its text
    for number, cells in _stored_rows(sheet, name):
        for cell in cells:
            if cell.value is None and cell.data_type == "n" and cell.coordinate in survey.formulas:
                raise InputError(
                    f"{name}, cell {cell.coordinate}: its formula has never been calculated. Open the workbook in a "
                    "spreadsheet program and save it, or store text that starts with `=` as text."
                )
        if row := _texts(cells, name):
            above = {column: span for column, span in above.items() if span[0] >= number}
            above |= {column: (spans[number, column], row[column]) for column in row if (number, column) in spans}
            yield number, _listed({column: text for column, (_, text) in above.items()} | row)


def first_cells(sheet: Any, name: str) -> Iterator[Cells]:
    """Yield raw values, which are enough to find a header, without the pass over the sheet that `cells_of` makes."""
    for _, cells in _stored_rows(sheet, name):
        if values := [cell.value for cell in cells if cell.value is not None]:
            yield values


def _stored_rows(sheet: Any, name: str) -> Iterator[tuple[int, list[Any]]]:
    from openpyxl.cell.read_only import EMPTY_CELL

    sheet.reset_dimensions()  # some programs record too few rows
    empty = 0
    for number, row in enumerate(sheet.iter_rows(), 1):
        cells = [cell for cell in row if cell is not EMPTY_CELL]
        if any(cell.value is not None for cell in cells):
            empty = 0
        else:
            empty += len(cells) + len(row) // 100  # openpyxl fills the gaps between cells, which takes time too
        if number > LAST_ROW:
            raise InputError(f"{name} has more rows than a sheet can hold. Save it as CSV.")
        if empty > limits.EMPTY_CELLS:
            raise InputError(
                f"{name} has over {limits.EMPTY_CELLS:,} empty cells in a run, by row {number:,}. "
                "Delete its empty rows, or save it as CSV."
            )
        if cells:
            yield number, cells


def _texts(cells: list[Any], name: str) -> dict[int, Any]:
    """The displayed text of the filled cells, by column number."""
    filled = [cell for cell in cells if cell.value is not None]
    if filled and filled[-1].column > limits.COLUMNS:
        raise InputError(
            f"{name}, cell {filled[-1].coordinate}: it is past the limit of {limits.COLUMNS:,} columns. Delete it."
        )
    return {cell.column: _shown(cell, name) for cell in filled}


def _listed(row: dict[int, Any]) -> Cells:
    return [row.get(column, "") for column in range(1, max(row) + 1)]


def _shown(cell: Any, name: str) -> Any:
    value = cell.value
    if cell.data_type == "e":
        return SpreadsheetError()
    if isinstance(value, str):
        return ESCAPED.sub(lambda match: chr(int(match[1], 16)), value)
    if isinstance(value, bool):
        return str(value).upper()
    if not isinstance(value, int | float):
        return value  # a date, which Excel may have made out of `1/2`, and so is not passed off as text
    try:
        return shown(value, cell.number_format)
    except UnknownFormat:
        raise InputError(
            f"{name}, cell {cell.coordinate}: the number format `{cell.number_format}` cannot be read. "
            "Choose another, or save the sheet as CSV."
        ) from None
