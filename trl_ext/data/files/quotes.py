"""Whether a TSV file's quotes enclose its cells, as spreadsheets write, or are text, as scripts and databases do."""

import csv
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trl_ext.errors import InputError

MAY_NEED_QUOTES = re.compile(r'[\t",;]|^\s|\s$|^$')
WORDS = re.compile(r"[^\W\d_]{2}")
NEVER_QUOTED = ("NA", "NaN", "NULL", "TRUE", "FALSE", "true", "false", "True", "False")


def quotes_are_text(lines: Iterator[str], path: Path, dialect: dict[str, Any]) -> bool:
    """Whether quotes are part of the text, judged by whether a program that quotes could have written the file."""
    escapes = False  # some quoting does real work: it escapes a quote or a line break
    strays = False  # an unquoted cell holds a quote
    needless = False  # a cell is quoted that need not be
    bare_words = False  # a cell of words is not quoted
    joins = 0  # the first line where a quote joins lines that each look like a whole row
    line, width = 1, 0
    try:
        for cells, written in _records(lines, dialect):
            if len(written) > 1:
                if width > 1 and _is_a_row(written[0], width) and _is_a_row(written[-1], width):
                    joins = joins or line
                else:
                    escapes = True
            elif len(parts := written[0].rstrip("\r\n").split("\t")) == len(cells) >= width > 0:
                for part, cell in zip(parts, cells, strict=True):
                    if part.lstrip(" ") == cell.lstrip(" "):
                        strays |= '"' in cell
                        bare_words |= cell not in NEVER_QUOTED and bool(WORDS.search(cell))
                    else:
                        escapes |= '"' in cell
                        needless |= not MAY_NEED_QUOTES.search(cell)
            line += len(written)
            if width < 2:  # the first row with several cells sets the table's width
                width = max(width, len(cells))
    except csv.Error:
        return True
    is_bare = strays or (needless and bare_words)
    if joins and is_bare == escapes:
        raise InputError(
            f"{path}, line {joins}: a quote opens here and closes on a later line, so these lines may be one row or "
            "several. Save the file as CSV or JSONL."
        )
    return is_bare and not escapes


def _records(lines: Iterator[str], dialect: dict[str, Any]) -> Iterator[tuple[list[str], list[str]]]:
    """The cells of each row if quotes enclose them, and the lines that it takes up."""
    written: list[str] = []

    def noted() -> Iterator[str]:
        for line in lines:
            written.append(line)
            yield line

    for cells in csv.reader(noted(), **dialect):
        yield cells, written
        written.clear()


def _is_a_row(line: str, width: int) -> bool:
    return line.count("\t") == width - 1 and not line.startswith("\t")  # a leading tab indents code
