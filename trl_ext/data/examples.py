"""Turn a source's rows into checked examples."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from trl_ext.data.layouts import LAYOUTS, Row
from trl_ext.data.messages import from_json, read_tools, without_nulls
from trl_ext.data.problems import BadRows, RowError, describe
from trl_ext.data.sources import Source
from trl_ext.data.tasks import TASKS, MissingField

MEDIA_COLUMNS = ("image", "images", "audio", "audios", "video", "videos")


@dataclass(frozen=True)
class CheckedRow:
    number: int  # counted from 1 over the whole source
    where: str  # file and row, for messages
    values: Row  # in TRL's layout
    columns: Row  # the row as it came, for the user's own functions


@dataclass(frozen=True)
class Reader:
    """How to read rows for one task."""

    task: str
    text_field: str = "text"
    formatting_func: Callable[[Row], str] | None = None

    def read(self, source: Source, bad_rows: BadRows) -> Iterator[CheckedRow]:
        """Yield the good rows, and add the others to `bad_rows`."""
        first_kind = None
        for number, (where, raw) in enumerate(source.rows(), 1):
            try:
                values = self.check(raw)
                kind = "messages" if is_conversational(values) else "plain text"
                if kind != (first_kind := first_kind or kind):
                    raise RowError(f"it holds {kind}, but earlier rows hold {first_kind}; use one layout throughout")
            except RowError as error:
                bad_rows.add(where, error)
            else:
                yield CheckedRow(number, where, values, raw)

    def check(self, raw: Any) -> Row:
        if isinstance(raw, RowError):
            raise raw
        if not isinstance(raw, dict):
            raise RowError(f"it is {describe(raw)}; a row must be an object with named fields")
        row = self._fields(raw)
        if media := [column for column in MEDIA_COLUMNS if row.get(column)]:
            raise RowError(f"it has `{media[0]}`, but only text is supported; remove the column to train on the text")
        for rewrite in LAYOUTS:
            rewrite(row)
        try:
            values = TASKS[self.task](row)
        except MissingField as error:
            raise RowError(f"{error}; the columns are {', '.join(f'`{name}`' for name in raw)}") from None
        if row.get("tools") is not None and (tools := read_tools(row["tools"])):
            values["tools"] = tools
        if options := row.get("chat_template_kwargs"):
            values["chat_template_kwargs"] = without_nulls(from_json(options, "chat_template_kwargs"))
            if not isinstance(values["chat_template_kwargs"], dict):
                raise RowError("`chat_template_kwargs` must be an object")
        return values

    def _fields(self, raw: Row) -> Row:
        if self.formatting_func:
            return {"text": self.formatting_func(raw)}
        if self.text_field != "text":
            if self.text_field not in raw:
                raise RowError(f"`{self.text_field}`, the `dataset_text_field`, is missing")
            return {"text": raw[self.text_field]}
        return dict(raw)


def is_conversational(values: Row) -> bool:
    return "messages" in values or isinstance(values.get("prompt"), list)
