"""JSON lines and JSON arrays, under either extension, without loading the file whole."""

import json
import re
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import IO, Any

from trl_ext.data.files import limits
from trl_ext.data.files.hints import Hints
from trl_ext.data.files.text import BLOCK, format_of, lines_of, open_text
from trl_ext.data.problems import RowError
from trl_ext.errors import InputError

WRAPPERS = ("data", "rows", "examples", "records", "items", "train")
SPACE = re.compile(r"[ \t\r\n]*")
TOO_DEEP = f"it is nested over {limits.NESTING} levels deep"


class _RepeatedKey(dict[str, Any]):
    """An object that has `key` twice. JSON allows that, and a parser would silently keep the last value."""

    key = ""


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        values, seen = _RepeatedKey(values), set()
        for key, _ in pairs:
            if key in seen:
                values.key = key
                break
            seen.add(key)
    return values


# Not strict, so that a raw tab in a string is read as the tab that it is.
DECODER = json.JSONDecoder(object_pairs_hook=_object, strict=False)


def read_json(path: Path, hints: Hints) -> Iterator[Any]:
    with open_text(path, hints) as file:
        has_lines = _has_a_row_on_each_line(file.read(BLOCK), format_of(path))
        file.seek(0)
        if has_lines:
            yield from (_parse_line(line) for line in lines_of(file, path) if not line.isspace())
        else:
            yield from _Values(file, path).rows()


def _has_a_row_on_each_line(start: str, suffix: str) -> bool:
    first, _, rest = start.strip().partition("\n")
    if first.startswith("[") and (not rest or isinstance(_parse_line(first), RowError)):
        return False
    if suffix == ".json":
        return bool(rest) and not isinstance(_parse_line(first), RowError)
    return first.strip() != "{"


def _parse_line(line: str) -> Any:
    try:
        # A byte-order mark stands inside a file that was joined from several.
        return _checked(DECODER.decode(line.strip().lstrip("\ufeff").removesuffix(",")), line)
    except RecursionError:
        return RowError(TOO_DEEP)
    except ValueError as error:
        return RowError(f"it is not valid JSON ({_explain(error)}); mend or remove the line")


def _checked(value: Any, text: str) -> Any:
    if isinstance(value, _RepeatedKey):
        return RowError(f"it has the key `{value.key}` twice; keep one")
    if text.count("[") + text.count("{") > limits.NESTING:
        level = [value]
        for _ in range(limits.NESTING):
            inside = (
                item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)
            )
            level = [item for items in inside for item in items]
        if any(isinstance(item, dict | list) for item in level):
            return RowError(TOO_DEEP)
    return value


def _explain(error: ValueError) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"{error.msg.removesuffix(' at')} at {error.doc[error.pos : error.pos + 20]!r}"
    return str(error)


class _Values:
    """Parses the items of an array, or objects that follow each other, through a sliding window on the file."""

    def __init__(self, file: IO[str], path: Path) -> None:
        self.file, self.path = file, path
        self.text, self.position = "", 0

    def rows(self) -> Iterator[Any]:
        in_array = self._take("[")
        for number in count(1):
            if in_array and self._take("]"):
                if self._peek():
                    raise self._error(number, "more follows the closing `]`")
                return
            if not self._peek():
                if in_array:
                    raise self._error(number, "the file ends before the closing `]`")
                return
            value = self._value(number)
            if not self._take(",") and in_array and self._peek() not in ("]", ""):
                raise self._error(number, "no comma follows it")
            is_whole_file = number == 1 and not in_array and not self._peek()
            yield from _unwrapped(value) if is_whole_file else [value]

    def _value(self, number: int) -> Any:
        while True:
            try:
                value, end = DECODER.raw_decode(self.text, self.position)
            except RecursionError:
                raise self._error(number, TOO_DEEP) from None
            except ValueError as error:
                # A value that the window cuts short fails near the window's end, or in its last string.
                is_cut = isinstance(error, json.JSONDecodeError) and (
                    error.pos > len(self.text) - 20 or error.msg.startswith("Unterminated")
                )
                if not (is_cut and self._read_more()):
                    raise self._error(number, _explain(error)) from None
            else:
                if end < len(self.text) - 2 or isinstance(value, dict) or not self._read_more():  # `1e` may be `1e5`
                    text, self.position = self.text[self.position : end], end
                    return _checked(value, text)

    def _read_more(self) -> bool:
        if (held := len(self.text) - self.position) > limits.ROW_SIZE:
            raise limits.row_too_large(self.path)
        if more := self.file.read(max(BLOCK, held)):
            self.text, self.position = self.text[self.position :] + more, 0
        return bool(more)

    def _peek(self) -> str:
        while True:
            self.position = SPACE.match(self.text, self.position).end()  # type: ignore[union-attr]
            if self.position < len(self.text) or not self._read_more():
                return self.text[self.position : self.position + 1]

    def _take(self, character: str) -> bool:
        found = self._peek() == character
        if found:
            self.position += 1
        return found

    def _error(self, number: int, cause: str) -> InputError:
        return InputError(
            f"{self.path}, row {number}: it is not valid JSON ({cause}). Mend it; no later row can be read."
        )


def _unwrapped(value: Any) -> list[Any]:
    """The rows of `{"data": [...]}`, or of pandas' default `{"column": {"0": ...}}`."""
    if not isinstance(value, dict) or not value:
        return [value]
    tables = [key for key, item in value.items() if isinstance(item, list) and item and isinstance(item[0], dict)]
    if len(tables) == 1 and tables[0].lower() in WRAPPERS:
        return value[tables[0]]
    columns = list(value.values())
    if all(isinstance(column, dict) and column.keys() == columns[0].keys() for column in columns) and all(
        map(str.isdigit, columns[0])
    ):
        return [{name: column[index] for name, column in value.items()} for index in columns[0]]
    return [value]
