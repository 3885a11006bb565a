"""Messages in the form that chat templates take."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

from trl_ext.data.problems import RowError

Message = dict[str, Any]

ROLES = ("system", "developer", "user", "assistant", "tool")
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
# Which characters of a message are trained, as Axolotl writes it. An `end_offset` is that of the last character.
DETAIL = "train_detail"
# A message's `content` is always text. Its images and clips stand under this key, as a tuple of `Slot`.
SLOTS = "_media"


class Slot(NamedTuple):
    place: int  # a character offset in the message's text
    kind: str
    value: Any  # what the data gives, if anything, and once the row is checked a `MediaItem`


def say(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def is_empty(message: Message) -> bool:
    return not message["content"].strip() and not message.get("tool_calls") and SLOTS not in message


def is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight", 1) != 0


def untrained_parts(message: Message) -> list[tuple[int, int]]:
    return [(part["begin_offset"], part["end_offset"] + 1) for part in message.get(DETAIL, ()) if not part["train"]]


def media_of(turns: Any) -> list[Any]:
    """The media items of a list of messages, in order. Plain text has none."""
    return [slot.value for message in turns for slot in message.get(SLOTS, ())] if isinstance(turns, list) else []


def without_media(message: Message) -> Message:
    return {key: value for key, value in message.items() if key != SLOTS}


def as_parts(message: Message, describe_item: Callable[[Any], Message] = lambda _: {}) -> Message:
    """The message with its content as a list of typed parts: text, images and audio."""
    text, parts, done = message["content"], [], 0
    for place, kind, item in message.get(SLOTS, ()):
        if place > done:
            parts.append({"type": "text", "text": text[done:place]})
        parts.append({"type": kind, **describe_item(item)})
        done = place
    if done < len(text) or not parts:
        parts.append({"type": "text", "text": text[done:]})
    return without_media(message) | {"content": parts}


def from_json(value: Any, field: str) -> Any:
    """Parse a cell if it is text, since flat formats such as CSV hold structures as JSON."""
    if not isinstance(value, str):
        return value
    if value.lstrip().startswith(("[{'", "{'")):
        raise RowError(f"`{field}` is written as Python prints it; write the cell with `json.dumps`")
    try:
        return json.loads(value)
    except (ValueError, RecursionError) as error:
        raise RowError(f"`{field}` is text that is not valid JSON ({error})") from None


def without_nulls(value: Any) -> Any:
    """Drop null keys at any depth. Arrow gives every object the keys of all others in its column, as nulls."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value
