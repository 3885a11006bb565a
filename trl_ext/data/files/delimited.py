"""CSV and TSV. Every cell stays the text that it is."""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import IO, Any

from trl_ext.data.files import limits
from trl_ext.data.files.hints import Hints
from trl_ext.data.files.quotes import quotes_are_text
from trl_ext.data.files.tables import HEADER_WITHIN, Cells, header_score, is_blank, named_rows
from trl_ext.data.files.text import format_of, lines_of, open_text
from trl_ext.errors import InputError

EXCEL_HINT = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)


def read_delimited(path: Path, hints: Hints) -> Iterator[Any]:
    csv.field_size_limit(max(csv.field_size_limit(), limits.ROW_SIZE))
    dialect = hints.once(_dialect, path)
    with open_text(path, hints, newline="") as file:
        yield from named_rows(enumerate(_cells(file, path, dialect), 1), str(path), hints)


def _cells(file: IO[str], path: Path, dialect: dict[str, Any]) -> Iterator[Cells]:
    file.seek(0)
    has_hint = bool(EXCEL_HINT.fullmatch(file.readline(20)))
    if not has_hint:
        file.seek(0)
    reader, line = csv.reader(lines_of(file, path), **dialect), 0
    try:
        for cells in reader:
            yield cells
            line = reader.line_num
    except csv.Error as error:
        # An open quote swallows the rows after it, so this cannot be skipped as one bad row.
        raise InputError(
            f"{path}, line {line + 1 + has_hint}: a quoted cell is not closed properly ({error}). "
            'Write a quote inside a quoted cell as "".'
        ) from None


def _dialect(path: Path, hints: Hints) -> dict[str, Any]:
    with open_text(path, hints, newline="") as file:
        dialect = _separators(file, path, hints)
        file.seek(0)
        if dialect["delimiter"] == "\t" and quotes_are_text(lines_of(file, path), path, dialect):
            hints.warn(f"In {path}, quotes do not enclose cells, so they are read as part of the text.")
            dialect["quoting"] = csv.QUOTE_NONE
    return dialect


def _separators(file: IO[str], path: Path, hints: Hints) -> dict[str, Any]:
    def first_rows(delimiter: str) -> list[Cells]:
        with suppress(InputError):
            rows = (cells for cells in _cells(file, path, {"delimiter": delimiter}) if not is_blank(cells))
            return list(islice(rows, HEADER_WITHIN))
        return []

    def score_of(delimiter: str) -> tuple[int, int]:
        """How many known column names the best header has with this delimiter, and then how many cells."""
        scores = [header_score(cells, hints) for cells in first_rows(delimiter)] or [(0, 0)]
        known_names, cells = max(scores)
        return known_names, cells if known_names else scores[0][1]

    hint = EXCEL_HINT.fullmatch(file.readline(20))
    delimiter = hint[1] if hint else max("\t,;|" if format_of(path) == ".tsv" else ",;\t|", key=score_of)
    dialect: dict[str, Any] = {"delimiter": delimiter, "strict": True}
    header, *rows = first_rows(delimiter) or [[]]
    if len(header) > 1 and rows and all(cell.startswith(" ") for cell in header[1:]):
        second_cells = [cells[1] for cells in rows if len(cells) > 1]
        if (
            sum(cell.startswith(" ") for cell in second_cells) > len(second_cells) / 2
            and header[0] == header[0].strip()
        ):
            hints.warn(f"In {path}, a space follows each separator. It is not read as part of the cell.")
            dialect["skipinitialspace"] = True
    return dialect
