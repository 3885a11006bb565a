"""Check conversations, and bring their dialects to the form that chat templates take."""

import json
import re
from typing import Any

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
    return not message["content"].strip() and not message.get("tool_calls")


def is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight", 1) != 0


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
    return say(role, "" if content is None else _read_content(content, where)) | message


def _read_content(content: Any, where: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise RowError(f"the `content` of {where} is {describe(content)}; it must be text")
    for part in content:
        if not (isinstance(part, dict) and isinstance(part.get("text"), str)):
            kind = part.get("type") if isinstance(part, dict) else describe(part)
            raise RowError(f"{where} holds a part of type `{kind}`; only text is supported")
    return "".join(part["text"] for part in content)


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
