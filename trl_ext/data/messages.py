"""Check conversations, and bring their dialects to the form that chat templates take."""

import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from trl_ext.data.problems import RowError, describe
from trl_ext.errors import did_you_mean

Message = dict[str, Any]

ROLES = ("system", "developer", "user", "assistant", "tool")
OTHER_ROLE_NAMES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "observation": "tool",
    "function": "tool",
    "function_response": "tool",
    "ipython": "tool",
}
TRANSCRIPT_TURN = re.compile(r"\n\n(Human|Assistant): ?")
# A message's `content` is always text. Its images and clips stand under this key, as a tuple of `Slot`.
SLOTS = "_media"
KIND_OF_PART = dict.fromkeys(("image", "image_url", "input_image"), "image")
KIND_OF_PART |= dict.fromkeys(("audio", "audio_url", "input_audio"), "audio")


class Slot(NamedTuple):
    place: int  # in the message's text
    kind: str
    value: Any  # what the data gives, if anything, and once the row is checked a `Medium`


def read_messages(value: Any, field: str) -> list[Message]:
    value = from_json(value, field)
    if isinstance(value, dict):
        value = [value]
    if not isinstance(value, list):
        raise RowError(f"`{field}` is {describe(value)}; it must be a list of messages")
    return [_read_message(message, f"message {number} of `{field}`") for number, message in enumerate(value, 1)]


def read_transcript(text: str) -> list[Message]:
    """Anthropic's `\\n\\nHuman: ...\\n\\nAssistant: ...`."""
    _, *parts = TRANSCRIPT_TURN.split("\n\n" + text.lstrip())
    turns = zip(parts[::2], parts[1::2], strict=True)
    return [say("user" if speaker == "Human" else "assistant", content) for speaker, content in turns]


def read_tools(value: Any) -> list[dict[str, Any]]:
    tools = without_nulls(from_json(value, "tools")) if value != "" else []
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise RowError("`tools` must be a list of JSON schemas")
    return tools


def say(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def is_empty(message: Message) -> bool:
    return not message["content"].strip() and not message.get("tool_calls") and SLOTS not in message


def is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight", 1) != 0


def media_of(turns: Any) -> list[Any]:
    """In order. Plain text has none."""
    return [slot.value for message in turns for slot in message.get(SLOTS, ())] if isinstance(turns, list) else []


def without_media(message: Message) -> Message:
    return {key: value for key, value in message.items() if key != SLOTS}


def as_parts(message: Message, describe_medium: Callable[[Any], Message] = lambda _: {}) -> Message:
    """With a list of typed parts for its content."""
    text, parts, done = message["content"], [], 0
    for place, kind, medium in message.get(SLOTS, ()):
        parts += [{"type": "text", "text": text[done:place]}] * (place > done)
        parts.append({"type": kind, **describe_medium(medium)})
        done = place
    parts += [{"type": "text", "text": text[done:]}] * (done < len(text) or not parts)
    return without_media(message) | {"content": parts}


def from_json(value: Any, field: str) -> Any:
    """Flat formats hold structures as JSON text."""
    if not isinstance(value, str):
        return value
    if value.lstrip().startswith(("[{'", "{'")):
        raise RowError(f"`{field}` is written as Python prints it; write the cell with `json.dumps`")
    try:
        return json.loads(value)
    except (ValueError, RecursionError) as error:
        raise RowError(f"`{field}` is text that is not valid JSON ({error})") from None


def without_nulls(value: Any) -> Any:
    """Arrow gives every object the keys of all others in its column, as nulls."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def _read_message(raw: Any, where: str) -> Message:
    if not isinstance(raw, dict):
        raise RowError(f"{where} is {describe(raw)}; it must be an object with `role` and `content`")
    if len(raw) == 2 and raw.get("role") in ROLES and type(raw.get("content")) is str:
        return say(raw["role"], raw["content"])
    message = {str(key).strip().lower(): value for key, value in raw.items() if value is not None}
    speaker = message.pop("role", None) or message.pop("from", None)
    content = message.pop("content" if "content" in message else "value", None)
    if not isinstance(speaker, str):
        raise RowError(f"{where} has no `role`")
    name = speaker.strip().lower()
    role = OTHER_ROLE_NAMES.get(name, name)
    if role not in ROLES:
        hint = did_you_mean(name, ROLES) or f" Use one of: {', '.join(ROLES)}"
        raise RowError(f"{where} has the unknown role `{speaker}`.{hint}")
    if message.get("weight", 1) not in (0, 1):
        raise RowError(f"{where} has the `weight` {message['weight']!r}; it must be 0 or 1")
    if message.get("weight") == 1:
        del message["weight"]
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if name == "function_call":
        calls, content = content, None
    if calls:
        message["tool_calls"] = _read_tool_calls(calls, where)
    elif content is None:
        raise RowError(f"{where} has no `content`")
    if not all(isinstance(slot, Slot) for slot in message.get(SLOTS) or [None] * (SLOTS in message)):
        raise RowError(f"{where} has the reserved key `{SLOTS}`; give images and audio as parts of its `content`")
    text, slots = _read_content("" if content is None else content, where)
    return say(role, text) | message | ({SLOTS: tuple(slots)} if slots else {})


def _read_content(content: Any, where: str) -> tuple[str, list[Slot]]:
    if isinstance(content, str):
        return content, []
    if not isinstance(content, list):
        raise RowError(f"the `content` of {where} is {describe(content)}; it must be text")
    text, slots = "", []
    for part in content:
        name = str(part.get("type")) if isinstance(part, dict) else describe(part)
        if kind := KIND_OF_PART.get(name):
            keys = (name, kind, f"{kind}_url", "path", "url", "base64", "bytes")
            key = next((key for key in keys if part.get(key) is not None), None)
            slots.append(Slot(len(text), kind, {key: part[key]} if key == "base64" else part.get(key)))
        elif isinstance(part, dict) and isinstance(part.get("text"), str):
            text += part["text"]
        else:
            raise RowError(f"{where} holds a part of type `{name}`; only text, image and audio are supported")
    return text, slots


def _read_tool_calls(value: Any, where: str) -> list[dict[str, Any]]:
    value = from_json(value, "tool_calls")
    calls = []
    for call in value if isinstance(value, list) else [value]:
        function = call.get("function") or call if isinstance(call, dict) else None
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            raise RowError(f"a tool call in {where} has no `name`")
        # OpenAI stores arguments as JSON text, which a template would quote a second time.
        arguments = from_json(without_nulls(function.get("arguments")) or {}, "arguments")
        identity = {"id": call["id"]} if call.get("id") else {}
        calls.append(identity | {"type": "function", "function": {"name": function["name"], "arguments": arguments}})
    return calls
