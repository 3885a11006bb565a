"""From rows of cells to rows with named fields, for CSV files and spreadsheets alike."""

from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from trl_ext.data.columns import normalise
from trl_ext.data.files.hints import Hints
from trl_ext.data.problems import RowError, count_rows
from trl_ext.errors import InputError

HEADER_WITHIN = 20

Cells = list[Any]


class TableRow(dict[str, Any]):
    """A row's cells by column. `place` is the number that a spreadsheet shows beside it."""

    __slots__ = ("place",)
    place: int


class BrokenRow(RowError):
    """A row whose cells do not fit the header."""

    def __init__(self, message: str, place: int = 0, cells: Cells | None = None) -> None:
        super().__init__(message)
        self.place, self.cells = place, cells or []


def is_blank(cells: Cells) -> bool:
    return not any(map(_is_filled, cells))


def header_score(cells: Cells, hints: Hints) -> tuple[int, int]:
    """How many known column names a row has, and then how many cells."""
    names = {normalise(cell) for cell in cells if isinstance(cell, str) and len(cell) < 200}
    return len(names & hints.column_names), sum(map(_is_filled, cells))


def named_rows(
    table: Iterator[tuple[int, Cells]], name: str, hints: Hints, omits_empty_cells: bool = False
) -> Iterator[Any]:
    """`table` has each row's place, and its cells."""
    rows = (row for row in table if not is_blank(row[1]))
    if not (first := list(islice(rows, HEADER_WITHIN))):
        return
    top = [cells for _, cells in first]
    index = _find_header(top, hints)
    if index:
        hints.warn(f"In {name}, skipped {count_rows(index)} above the header, from {str(top[0][0])[:40]!r}.")
    header = top[index]
    names = [str(cell).strip() for cell in header]
    if repeated := [title for title, count in Counter(names).items() if title and count > 1]:
        raise InputError(f"{name} has two columns named `{repeated[0]}`. Rename or remove one.")
    empty = dict.fromkeys(filter(None, names), "")
    for place, cells in chain(first[index + 1 :], rows):
        if not is_blank(cells[len(names) :]):
            fault = f"it has {len(cells)} cells under a header of {len(names)}; quote text that has a separator"
            yield BrokenRow(fault, place, cells)
        elif not omits_empty_cells and any(names[len(cells) :]):
            fault = f"it ends before its `{next(filter(None, names[len(cells) :]))}` cell; add the missing cells"
            yield BrokenRow(fault, place, cells)
        elif cells == header:
            yield BrokenRow("it repeats the header; remove it", place, cells)
        else:
            row = TableRow(empty)
            for number, (title, cell) in enumerate(zip(names, cells, strict=False), 1):
                if title or (number > 1 and _is_filled(cell)):  # a first column with no name is an index
                    row[title or f"column {number}"] = cell
            row.place = place
            yield row


def _find_header(rows: list[Cells], hints: Hints) -> int:
    scores = [header_score(cells, hints) for cells in rows]
    best = max(range(len(rows)), key=lambda index: scores[index][0])
    # A lone known word below an equally full row is more likely a cell of data.
    if scores[best][0] > 1 or (scores[best][0] == 1 and all(score[1] < scores[best][1] for score in scores[:best])):
        return best
    if scores[best] == (1, 1):
        return best
    return next((index for index, (_, filled) in enumerate(scores) if filled > 1), 0) if scores[-1][1] > 1 else 0


def _is_filled(cell: Any) -> bool:
    return not isinstance(cell, str) or bool(cell.strip())
