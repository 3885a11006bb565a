"""Read one logged model call: a request with its response, from OpenAI's two APIs or from Anthropic's."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from trl_ext.data.messages import REASONING_FIELDS, Message, from_json, say
from trl_ext.data.problems import RowError, UnusableRow, describe

Body = dict[str, Any]

ID_NAMES = ("episode", "episode_id")
# Training on such a response would teach the model to end its turn in mid-sentence.
CUT_SHORT = (
    *("length", "content_filter"),  # OpenAI's
    *("abort", "error", "model_length", "insufficient_system_resource"),  # of servers that follow its API
    *("max_tokens", "model_context_window_exceeded", "pause_turn", "refusal"),  # Anthropic's
)
OF_A_REPLY = ("content", "tool_calls", "function_call", *REASONING_FIELDS)
KEPT_BY_THE_SERVER = ("previous_response_id", "conversation", "prompt")


def is_call(row: Any) -> bool:
    if not isinstance(row, Mapping) or "request" not in row or "messages" in row or "prompt" in row:
        return False
    with suppress(RowError):
        return not _body(row["request"], "request").keys().isdisjoint(("messages", "input"))
    return False


def read_call(row: Mapping[str, Any]) -> Body:
    """The call as a row of `prompt`, `completion` and what else the chat template is given."""
    request, response = _body(row["request"], "request"), _successful_response(row)
    request |= _body(request.get("extra_body", {}), "extra_body")  # as a client sends it
    if "choices" in response:
        prompt, reply = _items(request, "messages"), _only_choice(response)
        if request.get("continue_final_message"):
            prompt, reply = _after_a_prefill(prompt, reply)
    elif "output" in response:
        prompt, reply = _from_responses_api(request, response)
    elif "content" in response:
        prompt, reply = _from_anthropic(request, response)
    else:
        raise RowError("`response` has no `choices`, `output` or `content`; log the whole body that the API returns")
    system = request.get("system") or request.get("instructions")
    return {
        "prompt": [say("system", system), *prompt] if system else prompt,
        "completion": reply,
        "tools": _tools(request),
        "chat_template_kwargs": request.get("chat_template_kwargs"),
    }


def _body(cell: Any, field: str) -> Body:
    """Batch files and proxies put the body into an envelope. Tables fill absent keys with null."""
    if not isinstance(value := from_json(cell, field), dict):
        fix = "join a stream's chunks into one response" if isinstance(value, list) else "log the call's JSON body"
        raise RowError(f"`{field}` is {describe(value)}; {fix}")
    value = {key: item for key, item in value.items() if item is not None}
    return value | _body(value["body"], field) if "body" in value and not _has_failed(value) else value


def _has_failed(body: Body) -> bool:
    return bool(body.get("error")) or body.get("status_code", 200) not in (200, "200")


def _successful_response(row: Mapping[str, Any]) -> Body:
    response = _body(row.get("response") or {}, "response") if not row.get("error") else {}
    if not response or _has_failed(response):
        raise UnusableRow("the call failed, so there is no response to train on")
    return response


def _items(body: Body, key: str) -> list[Body]:
    items = body.get(key)
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise RowError(f"the call's `{key}` must be a list of objects")
    return items


def _check_ending(reason: Any) -> None:
    if reason in CUT_SHORT:
        raise UnusableRow(f"the response was cut short ({reason}), so it has no end to train on")


def _only_choice(response: Body) -> list[Message]:
    if len(choices := _items(response, "choices")) != 1:
        raise RowError(f"`response` has {len(choices)} `choices`; give each choice a line of its own")
    if not isinstance(message := choices[0].get("message"), dict):
        raise RowError("the choice in `response` has no `message`; join a stream's chunks into one response")
    _check_ending(choices[0].get("finish_reason"))
    parts = {key: message[key] for key in OF_A_REPLY if message.get(key)}
    return [say("assistant", message.get("refusal") or "") | parts]


def _from_anthropic(request: Body, response: Body) -> tuple[list[Message], list[Message]]:
    _check_ending(response.get("stop_reason"))
    return _after_a_prefill(_items(request, "messages"), [say("assistant", response["content"])])


def _after_a_prefill(prompt: list[Message], reply: list[Message]) -> tuple[list[Message], list[Message]]:
    """If the request ends with the assistant's words, the response goes on from them, in the same turn."""
    if prompt and prompt[-1].get("role") == "assistant":
        return prompt[:-1], [prompt[-1] | {"loss": False}, *reply]
    return prompt, reply


def _from_responses_api(request: Body, response: Body) -> tuple[list[Message], list[Message]]:
    for key in filter(request.get, KEPT_BY_THE_SERVER):
        raise RowError(f"the request has `{key}`, so part of its context is not in the log; log the whole `input`")
    if (status := response.get("status", "completed")) != "completed":
        raise UnusableRow(f"the response is {status}, so it has no end to train on")
    asked = request.get("input")
    prompt = [say("user", asked)] if isinstance(asked, str) else _turns(_items(request, "input"))
    return prompt, _turns(_items(response, "output"))


def _turns(items: list[Body]) -> list[Message]:
    """The Responses API has an item for each thought, text and call. Those that stand together are one turn."""
    turns: list[Message] = []
    for item in items:
        kind = item.get("type") or "message"
        if kind == "function_call_output":
            turns.append(say("tool", item.get("output") or "") | {"tool_call_id": item.get("call_id")})
        elif kind == "message" and item.get("role") != "assistant":
            turns.append({"role": item.get("role"), "content": item.get("content")})
        else:
            if not turns or turns[-1]["role"] != "assistant":
                turns.append({"role": "assistant", "content": []})
            turns[-1]["content"] += _parts(item, kind)
    return turns


def _parts(item: Body, kind: str) -> list[Body]:
    if kind == "function_call":
        return [
            {"type": "tool_use", "id": item.get("call_id"), "name": item.get("name"), "input": item.get("arguments")}
        ]
    if kind == "reasoning":  # its `summary` is not what the model wrote, or read
        thoughts = _items(item, "content") if item.get("content") else []
        return [{"type": "thinking", "thinking": part.get("text")} for part in thoughts]
    if kind != "message":
        raise RowError(f"the call has an item of type `{kind}`; only messages, reasoning and functions are supported")
    return [{"text": item["content"]}] if isinstance(item.get("content"), str) else _items(item, "content")


def _tools(request: Body) -> list[Body]:
    if request.get("functions"):
        return [{"type": "function", "function": function} for function in _items(request, "functions")]
    return [_nested(tool) for tool in _items(request, "tools")] if request.get("tools") else []


def _nested(tool: Body) -> Body:
    """The Responses API writes a function's fields beside its `type`, and chat templates look under `function`."""
    if tool.get("type") != "function" or tool.get("function"):
        return tool
    return {"type": "function", "function": {key: value for key, value in tool.items() if key != "type"}}
