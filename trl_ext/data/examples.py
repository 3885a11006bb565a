"""Turn a source's rows into checked examples."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

from trl_ext.data import media_rows
from trl_ext.data.columns import ALIASES, Columns, list_columns, normalise, renamed
from trl_ext.data.layouts import LAYOUTS, Purpose, Row
from trl_ext.data.media_cells import CellReader
from trl_ext.data.messages import from_json, read_tools, without_nulls
from trl_ext.data.problems import BadRows, RowError, describe
from trl_ext.data.sources import Source
from trl_ext.data.tasks import TASKS, MissingField
from trl_ext.errors import InputError

ALWAYS_CONSUMED = frozenset(("messages", "prompt", "system", "tools", "chat_template_kwargs"))


class CheckedRow(NamedTuple):
    number: int  # counted from 1 over the whole source
    file: str
    number_in_file: int
    values: Row  # in TRL's layout
    columns: Row  # all others, for the user's own functions

    @property
    def where(self) -> str:
        return locate(self.file, self.number_in_file)


@dataclass(frozen=True)
class Reader:
    """How to read rows for one task."""

    task: str
    text_field: str = "text"
    formatting_func: Callable[[Row], str] | None = None
    numbers: Callable[[Row], tuple[float, ...]] | None = None  # reads what a loss needs beside the tokens

    def read(self, source: Source, bad_rows: BadRows) -> Iterator[CheckedRow]:
        """Yield the good rows, and add the others to `bad_rows`."""
        kinds, first_kind = ("plain text", "messages"), None
        purpose = Purpose(self.task, frozenset(field for field, _ in source.columns))
        for number, (file, number_in_file, raw) in enumerate(source.rows(), 1):
            try:
                values, others = self._check(raw, source, file, purpose)
                if number == 1 and not media_rows.row_media(values):
                    media_rows.warn_of_unused(others, source.name)
                kind = kinds[is_conversational(values)]
                if kind != (first_kind := first_kind or kind):
                    raise RowError(f"it holds {kind}, but earlier rows hold {first_kind}; use one layout throughout")
            except RowError as error:
                if source.reports_bad_rows:
                    bad_rows.add(locate(file, number_in_file), error)
            else:
                if source.keeps is None or source.keeps(values):
                    yield CheckedRow(number, file, number_in_file, values, others)

    def _check(self, raw: Any, source: Source, file: str, purpose: Purpose) -> tuple[Row, Row]:
        if isinstance(raw, RowError):
            raise raw
        if not isinstance(raw, dict | Mapping):
            raise RowError(f"it is {describe(raw)}; a row must be an object with named fields")
        row, as_chat = self._fields(raw, source.columns), source.as_chat
        has_media_column = not media_rows.ALL_COLUMNS.isdisjoint(row)
        cells = media_rows.take_cells(row) if has_media_column else {}
        for rewrite in LAYOUTS:
            rewrite(row, purpose)
        if as_chat or has_media_column:
            row.setdefault("system", None)  # as for any file with a system column
        try:
            values = TASKS[self.task](row)
        except MissingField as error:
            raise RowError(f"{error}; {list_columns(raw)}; name yours with `--columns FIELD=COLUMN`") from None
        if as_chat and not is_conversational(values):
            raise RowError("it has no prompt and answer for `as_chat` to make turns of")
        media_rows.attach(values, cells, CellReader(file, source.allow_media_urls))
        if self.numbers:
            values["numbers"] = self.numbers(row)
        if row.get("tools") is not None and (tools := read_tools(row["tools"])):
            values["tools"] = tools
        if options := row.get("chat_template_kwargs"):
            values["chat_template_kwargs"] = without_nulls(from_json(options, "chat_template_kwargs"))
            if not isinstance(values["chat_template_kwargs"], dict):
                raise RowError("`chat_template_kwargs` must be an object")
        return values, {
            name: value for name, value in row.items() if name not in values and name not in ALWAYS_CONSUMED
        }

    def _fields(self, raw: Any, columns: Columns) -> Row:
        if self.formatting_func:
            return {"text": self.formatting_func(raw)} | _media_columns(raw)
        if self.text_field != "text":
            columns += (("text", self.text_field),)
        row = renamed(raw, columns)
        return {"text": row["text"]} | _media_columns(row) if columns and columns[-1][0] == "text" else row


def _media_columns(row: Row) -> Row:
    """Kept even where nothing else is, so that they are refused and not dropped."""
    return {name: row[name] for name in media_rows.ALL_COLUMNS.intersection(row)}


def locate(file: str, number: int) -> str:
    return f"{file}, row {number}"


def is_conversational(values: Row) -> bool:
    return "messages" in values or isinstance(values.get("prompt"), list)


def fields_of(source: Source) -> set[str]:
    """The fields that a source's first rows have, under TRL's names."""
    rows = [raw for _, _, raw in islice(source.rows(), 20) if isinstance(raw, Mapping)]
    names = {normalise(str(name)) for row in rows for name in row} - {normalise(column) for _, column in source.columns}
    names |= {field for field, _ in source.columns}
    return names | {field for field, others in ALIASES.items() if not names.isdisjoint(others)}


def guess_task(source: Source) -> str:
    fields = fields_of(source)
    has_completion = bool(fields & {"completion", "messages"}) or {"question", "answer"} <= fields
    if fields & {"chosen", "rejected", "completions"} or {"completion", "score"} <= fields:
        return "preference"
    if "label" in fields and (has_completion or {"prompt", "answer"} <= fields):
        return "unpaired"
    if has_completion or "input_ids" in fields:
        return "sft"
    if fields & {"prompt", "instruction"}:
        return "prompt"
    if "text" in fields or not fields:  # with no readable row, any task will name what is wrong
        return "text"
    raise InputError(
        f"Cannot tell what {source.name} is for: {list_columns(sorted(fields))}. "
        "Say which is which, as in `--columns prompt=Frage,completion=Antwort`."
    )
