"""Put a row's images and clips into its messages, and take them out again for a file."""

import re
from typing import Any

from trl_ext.data.dialects import read_messages
from trl_ext.data.layouts import Row
from trl_ext.data.media_cells import CellReader
from trl_ext.data.messages import SLOTS, Message, Slot, as_parts, from_json, media_of
from trl_ext.data.problems import RowError
from trl_ext.errors import warn_once
from trl_ext.media.item import KINDS, MediaItem

COLUMNS = {f"{kind}{ending}": kind for kind in KINDS for ending in ("", "s", "_base64")}
ALL_COLUMNS = frozenset((*COLUMNS, "video", "videos"))
MEDIA_FILE = re.compile(r"\.(jpe?g|png|webp|wav|flac|mp3|ogg)\Z", re.IGNORECASE)
ANSWERS = ("completion", "chosen", "rejected")


def take_cells(row: Row) -> dict[str, list[Any]]:
    """Remove the media columns, and return their cells by kind."""
    cells: dict[str, list[Any]] = {}
    for column in sorted(ALL_COLUMNS.intersection(row)):
        value = row.pop(column)
        value = from_json(value, column) if isinstance(value, str) and value.startswith(('["', "[]")) else value
        if value is None or (isinstance(value, str | list | bytes) and not value):
            continue
        if column not in COLUMNS:
            raise RowError(f"it has `{column}`, which is not supported; remove the column, or give frames as `images`")
        if (kind := COLUMNS[column]) in cells:
            raise RowError(f"it has `{column}` and another {kind} column; keep one")
        items = list(value) if isinstance(value, list | tuple) and not isinstance(value, MediaItem) else [value]
        cells[kind] = [{"base64": item} for item in items] if column.endswith("base64") else items
    return cells


def attach(values: Row, cells: dict[str, list[Any]], reader: CellReader) -> None:
    """Give each slot of the conversation its `MediaItem`."""
    field = "messages" if "messages" in values else "prompt"
    if any(media_of(values.get(name)) for name in ANSWERS):
        raise RowError("an answer holds an image or a clip; move it to `prompt`")
    if not (cells or media_of(values.get(field))):
        return
    if not isinstance(turns := values.get(field), list):
        raise RowError(f"it has {min(cells)}, and no prompt to put that in; use `messages`, or `prompt` and an answer")
    if any(SLOTS in message for message in turns if message["role"] == "assistant"):
        raise RowError("an assistant turn holds an image or a clip; move it to a user turn")
    turns = [dict(message) for message in turns]
    for kind in KINDS:
        given = cells.get(kind, [])
        if given and not _slots_of(turns, kind):
            _make_slots(turns, kind, len(given))
        _fill_slots(turns, kind, given, reader)
    values[field] = turns


def warn_of_unused(columns: Row, source: str) -> None:
    for name, value in columns.items():
        is_stored = (
            isinstance(value, bytes) or hasattr(value, "getexif") or (isinstance(value, dict) and "bytes" in value)
        )
        if is_stored or (isinstance(value, str) and MEDIA_FILE.search(value)):
            warn_once(
                f"The column `{name}` of {source} seems to hold images or audio, which the model is not given. "
                f"To give them, use `--columns image={name}` or `audio={name}`."
            )


def read_prompt(messages: list[Message]) -> Row:
    """Read a prompt from messages that come from no data set, and whose parts carry their own media."""
    values = {"prompt": read_messages(messages, "messages")}
    attach(values, {}, CellReader())
    return values


def row_media(values: Row) -> list[MediaItem]:
    return media_of(values.get("messages") or values.get("prompt"))


def for_a_file(values: Row, with_bytes: bool = True) -> Row:
    """The row as it can be written to JSON, with its media as typed parts.

    A part names the user's own file if there is one. Other media are embedded, or without `with_bytes` named by their
    copy in the cache.
    """

    def address(item: MediaItem) -> Message:
        return {"url": item.as_url()} if with_bytes and item.is_a_copy else {"path": item.path}

    if not row_media(values):
        return values
    field = "messages" if "messages" in values else "prompt"
    return values | {field: [as_parts(message, address) if SLOTS in message else message for message in values[field]]}


def _slots_of(turns: list[Message], kind: str) -> list[Slot]:
    return [slot for message in turns for slot in message.get(SLOTS, ()) if slot.kind == kind]


def _make_slots(turns: list[Message], kind: str, count: int) -> None:
    """Add `count` empty slots: where the text has LLaVA's `<image>` tags, or else before the first question."""
    questions, tag = [message for message in turns if message["role"] != "assistant"], f"<{kind}>"
    if not any(tag in message["content"] for message in questions):
        first = next((message for message in questions if message["role"] == "user"), turns[0])
        first[SLOTS] = (*[Slot(0, kind, None)] * count, *first.get(SLOTS, ()))
    for message in questions:
        while (place := message["content"].find(tag)) >= 0:
            message["content"] = message["content"].replace(tag, "", 1)
            slots = message.get(SLOTS, ())
            later = [slot._replace(place=max(place, slot.place - len(tag))) for slot in slots if slot.place > place]
            message[SLOTS] = (*(slot for slot in slots if slot.place <= place), Slot(place, kind, None), *later)


def _fill_slots(turns: list[Message], kind: str, given: list[Any], reader: CellReader) -> None:
    """Fill slots from a column's cells: all slots if there are as many cells, and otherwise the empty ones."""
    slots = _slots_of(turns, kind)
    if len(given) != len(slots):
        if (empty := sum(slot.value is None for slot in slots)) != len(given):
            raise RowError(f"its messages have a place for {empty} {kind}(s), and its columns give {len(given)}")
        remaining = iter(given)
        given = [next(remaining) if slot.value is None else slot.value for slot in slots]
    media = (reader.read(kind, cell, number) for number, cell in enumerate(given, 1))
    for message in turns:
        if SLOTS in message:
            message[SLOTS] = tuple(
                [slot._replace(value=next(media)) if slot.kind == kind else slot for slot in message[SLOTS]]
            )
