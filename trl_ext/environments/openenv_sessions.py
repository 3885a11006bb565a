"""One episode's hold on an OpenEnv environment: on a server, or in this process.

OpenEnv's own client cannot be installed beside vLLM, as the two need different versions of `mcp`.
"""

import inspect
import json
import typing
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, Protocol

import httpx2

from trl_ext.errors import InputError, import_extra
from trl_ext.generation.event_loop import in_event_loop

Result = dict[str, Any]  # with `observation`, `reward` and `done`

LARGEST_MESSAGE = 2**27


class InvalidAction(ValueError):
    """The fault is the model's."""


class Session(Protocol):
    def reset(self, options: dict[str, Any]) -> Result: ...

    def step(self, action: dict[str, Any]) -> Result: ...

    def close(self) -> None: ...


class Served:
    """A server makes an environment for each WebSocket."""

    def __init__(self, url: str) -> None:
        connect = import_extra("websockets.sync.client", "openenv").connect
        self._stack = ExitStack()
        self._socket = self._stack.enter_context(connect(f"ws{url.removeprefix('http')}/ws", max_size=LARGEST_MESSAGE))

    @staticmethod
    def action_schema(url: str) -> dict[str, Any]:
        import_extra("websockets", "openenv")
        try:
            return httpx2.get(f"{url}/schema", timeout=60).raise_for_status().json()["action"]
        except (httpx2.HTTPError, httpx2.InvalidURL, ValueError, KeyError, TypeError) as error:
            raise InputError(f"No OpenEnv server answers at {url}. Start it first. ({error})") from None

    def reset(self, options: dict[str, Any]) -> Result:
        return self._ask("reset", options)

    def step(self, action: dict[str, Any]) -> Result:
        return self._ask("step", action)

    def close(self) -> None:
        self._send({"type": "close"})
        self._stack.close()

    def _send(self, message: dict[str, Any]) -> None:
        from websockets import ConnectionClosed

        with suppress(ConnectionClosed):  # a server that hangs up has said why, which is still to be read
            self._socket.send(json.dumps(message))

    def _ask(self, kind: str, data: dict[str, Any]) -> Result:
        self._send({"type": kind, "data": data})
        reply = json.loads(self._socket.recv())
        data = reply["data"]
        if reply["type"] != "error":
            return data
        if data.get("code") == "VALIDATION_ERROR" and kind == "step":
            raise InvalidAction(_reasons(data.get("errors") or []))
        if data.get("code") == "CAPACITY_REACHED":
            raise ConnectionError(
                "the server is full. Raise its `max_concurrent_envs` to the episodes that run at once."
            )
        raise RuntimeError(data.get("message"))


class InProcess:
    """It calls an `Environment` as OpenEnv's server would."""

    def __init__(self, kind: type) -> None:
        self._environment = kind()

    @staticmethod
    def action_schema(kind: type) -> dict[str, Any]:
        if getattr(kind, "REQUIRES_SINGLE_THREAD_EXECUTOR", False):
            raise InputError(f"`{kind.__name__}` must stay in one thread. Serve it, and give its URL.")
        return _action_class(kind).model_json_schema()

    def reset(self, options: dict[str, Any]) -> Result:
        reset = self._method("reset")
        parameters = inspect.signature(reset).parameters
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            options = {name: value for name, value in options.items() if name in parameters}
        return _result(reset(**options))

    def step(self, action: dict[str, Any]) -> Result:
        from openenv.core.env_server import deserialize_action
        from pydantic import ValidationError

        try:
            checked = deserialize_action(action, _action_class(type(self._environment)))
        except ValidationError as error:
            raise InvalidAction(_reasons(error.errors())) from None
        return _result(self._method("step")(checked))

    def close(self) -> None:
        self._environment.close()

    def _method(self, name: str) -> Callable[..., Any]:
        from openenv.core.env_server import Environment

        is_async = getattr(type(self._environment), f"{name}_async") is not getattr(Environment, f"{name}_async")
        return getattr(self._environment, f"{name}_async" if is_async else name)


def _action_class(kind: Any) -> Any:
    from openenv.core.env_server import Action, CallToolAction, MCPEnvironment

    if issubclass(kind, MCPEnvironment):
        return CallToolAction
    declared = [hint for base in getattr(kind, "__orig_bases__", ()) for hint in typing.get_args(base)]
    with suppress(NameError):
        declared += typing.get_type_hints(kind.step).values()
    for hint in declared:
        if isinstance(hint, type) and issubclass(hint, Action) and hint is not Action:
            return hint
    raise InputError(f"Give the `action` of `{kind.__name__}.step` a type hint, which says what the model must write.")


def _result(observation: Any) -> Result:
    if inspect.isawaitable(observation):
        observation = in_event_loop(observation).result()
    shown = observation.model_dump(mode="json", exclude={"reward", "done"}, fallback=str)
    return {"observation": shown, "reward": observation.reward, "done": observation.done}


def _reasons(errors: list[Any]) -> str:
    return "; ".join(f"{'.'.join(map(str, error['loc']))}: {error['msg']}" for error in errors)
