"""Read a model's tool calls, and run them within limits."""

import copy
import inspect
import json
import re
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any

from transformers.utils import get_json_schema

from trl_ext.data.messages import Message, say
from trl_ext.errors import InputError
from trl_ext.generation.event_loop import in_event_loop
from trl_ext.generation.reply_text import GEMMA_THOUGHT

Tool = Callable[..., Any]

HERMES_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
UNREADABLE = "unreadable"  # the name given to a call that is not valid JSON


def schema_of(tool: Tool) -> dict[str, Any]:
    try:
        return get_json_schema(tool)
    except Exception as error:
        name = getattr(tool, "__name__", tool)
        raise InputError(f"The tool `{name}` needs type hints, and a docstring with `Args:`. {error}") from None


class CallParser:
    """By the tokenizer's own response template, or TRL's for its chat template, or else in the Hermes format."""

    def __init__(self, tokenizer: Any) -> None:
        from trl import add_response_schema

        self._tokenizer = copy.copy(tokenizer)
        if not getattr(tokenizer, "response_template", None):
            with suppress(ValueError):
                add_response_schema(self._tokenizer)

    def __call__(self, text: str, tokens: list[int], context: list[int], schemas: list[Any]) -> Message:
        if self._tokenizer.decode(context[-16:]).endswith(GEMMA_THOUGHT) and not text.startswith("<think>"):
            text = f"<think>{text}"  # after a tool's reply, the template opens the thought
        if getattr(self._tokenizer, "response_template", None):
            with suppress(ValueError, TypeError, KeyError):  # what a model writes need not parse
                message = self._tokenizer.parse_response(tokens, prefix=context, tools=schemas)
                if calls := [_checked(call.get("function")) for call in message.get("tool_calls") or ()]:
                    return say("assistant", message.get("content") or "") | {"tool_calls": calls}
            return say("assistant", text)
        calls = [_checked(_from_json(body)) for body in HERMES_CALL.findall(text)]
        return say("assistant", HERMES_CALL.sub("", text)) | ({"tool_calls": calls} if calls else {})


class Call:
    """A function in a thread of its own. Past its deadline an async one is cancelled, and any other is left to run."""

    def __init__(self, function: Callable[[], Any], timeout: float) -> None:
        self._future: Future[Any] = Future()
        self._timeout, self._deadline = timeout, time.monotonic() + timeout
        threading.Thread(target=self._run, args=(function,), daemon=True).start()

    def result(self) -> Any:
        if not wait([self._future], max(0, self._deadline - time.monotonic())).done:
            raise TimeoutError(f"no result within {self._timeout:g} seconds")
        return self._future.result()

    def _run(self, function: Callable[[], Any]) -> None:
        try:
            result = function()
            if inspect.isawaitable(result):
                awaited = in_event_loop(result)
                if not wait([awaited], max(0, self._deadline - time.monotonic())).done:
                    awaited.cancel()
                    return
                result = awaited.result()
            self._future.set_result(result)
        except BaseException as error:  # even `sys.exit` must not end the run
            self._future.set_exception(error if isinstance(error, Exception) else RuntimeError(repr(error)))


def start(call: dict[str, Any], tools: dict[str, Tool], timeout: float) -> Call:
    name, arguments = call["function"]["name"], call["function"]["arguments"]

    def run() -> Any:
        if name not in tools:
            problem = (
                "the call needs JSON with `name` and `arguments`" if name == UNREADABLE else f"no tool is named {name}"
            )
            raise ValueError(f"{problem}; the tools are {', '.join(tools)}")
        return tools[name](**arguments)

    return Call(run, timeout)


def shortened(text: str, limit: int) -> str:
    text = text.encode(errors="replace").decode()
    return text if len(text) <= limit else f"{text[: limit - limit // 2]}...{text[len(text) - limit // 2 :]}"


def _from_json(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text)


def _checked(function: Any) -> dict[str, Any]:
    fields = function if isinstance(function, dict) else {}
    name, arguments = fields.get("name"), fields.get("arguments") or {}
    if not (isinstance(name, str) and isinstance(arguments, dict)):
        name, arguments = UNREADABLE, {}
    return {"type": "function", "function": {"name": name, "arguments": arguments}}
