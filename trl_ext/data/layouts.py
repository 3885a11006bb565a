"""Recognise the layouts that data comes in, and rewrite rows in TRL's own.

Each function in `LAYOUTS` rewrites the rows that it recognises and leaves others alone.
"""

import re
from collections.abc import Callable
from typing import Any

from trl_ext.data.messages import from_json, read_messages, read_transcript, say
from trl_ext.data.problems import RowError, describe

Row = dict[str, Any]

# For each field, the other names that it goes by, in order of preference.
ALIASES = {
    "messages": ("conversations", "conversation"),
    "prompt": ("question", "problem", "query", "input"),
    "chosen": ("preferred_output",),
    "rejected": ("non_preferred_output",),
    "completion": ("output", "response", "answer"),
}
MESSAGES_AS_JSON = re.compile(r'\s*\[?\s*\{\s*"(role|from|content|value)"\s*:')


def text_of(row: Row, field: str) -> str:
    if not isinstance(row[field], str):
        raise RowError(f"`{field}` is {describe(row[field])}; it must be text, so put it in quotes")
    return row[field]


def _json_cells(row: Row) -> None:
    for field in ("prompt", "completion", "chosen", "rejected"):
        if isinstance(cell := row.get(field), str) and MESSAGES_AS_JSON.match(cell):
            try:
                row[field] = read_messages(cell, field)
            except RowError:
                continue  # an answer that merely looks like a message


def _openai_preference(row: Row) -> None:
    if isinstance(row.get("input"), dict) and "messages" in row["input"]:
        request = row.pop("input")
        row["prompt"], row["tools"] = request["messages"], request.get("tools")


def _alpaca(row: Row) -> None:
    if "instruction" not in row or row.get("prompt") is not None or "messages" in row:
        return
    parts = [text_of(row, "instruction")]
    parts += [text_of(row, field) for field in ("input", "context") if row.get(field) not in (None, "")]
    history = from_json(row.get("history") or [], "history")
    if not isinstance(history, list) or not all(isinstance(turn, list) and len(turn) == 2 for turn in history):
        raise RowError("`history` must be a list of [question, answer] pairs")
    earlier = [say(role, text) for turn in history for role, text in zip(("user", "assistant"), turn, strict=True)]
    row["prompt"] = [*earlier, say("user", "\n\n".join(parts))]
    for field in ("instruction", "input", "context", "history"):
        row.pop(field, None)
    if "chosen" not in row and "label" not in row and (answer := _first_of(row, ("output", "response"))):
        row["messages"] = [*row.pop("prompt"), say("assistant", text_of(row, answer))]
        del row[answer]


def _transcripts(row: Row) -> None:
    sides = [row.get("chosen"), row.get("rejected")]
    if "prompt" not in row and all(isinstance(side, str) and side.startswith("\n\nHuman:") for side in sides):
        row["chosen"], row["rejected"] = read_transcript(row["chosen"]), read_transcript(row["rejected"])


def _other_names(row: Row) -> None:
    for field, names in ALIASES.items():
        if field not in row and (name := _first_of(row, names)):
            row[field] = row.pop(name)


def _first_of(row: Row, names: tuple[str, ...]) -> str | None:
    return next((name for name in names if name in row), None)


LAYOUTS: list[Callable[[Row], None]] = [_openai_preference, _alpaca, _other_names, _json_cells, _transcripts]
