"""OpenEnv's environments as conversations: observations are the user's turns, and the model's turns are actions."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from typing import Any

from trl_ext.data.layouts import Row
from trl_ext.environments.openenv_sessions import InProcess, InvalidAction, Result, Served, Session
from trl_ext.environments.suite import SIZE, Suite, checked_size
from trl_ext.errors import InputError
from trl_ext.generation.episodes import HoldsSession

NOT_FOR_RESET = ("prompt", "tools", "chat_template_kwargs", "environment")


class OpenEnv(Suite):
    """An `environment_factory`. A task is a seed for `reset`.

    Args:
        environment: The URL of a running server, or a subclass of OpenEnv's `Environment`.
        size: The number of seeds.
        show: The fields of an observation that the model sees. By default, all but `metadata`.
        invalid_reward: For a turn that is no valid action. The model is told why, and may try again.
        same_start: Stop if two episodes of one task begin with different observations.
    """

    def __init__(
        self,
        environment: Any,
        size: int = SIZE,
        show: str | list[str] | None = None,
        invalid_reward: float = 0.0,
        same_start: bool = True,
    ) -> None:
        is_url = isinstance(environment, str) and environment.startswith(("http://", "https://"))
        if not (is_url or isinstance(environment, type)):
            raise InputError(
                f"OpenEnv needs the URL of a running server, or an `Environment` class, and not {environment!r:.80}. "
                "Nothing is downloaded or started for you."
            )
        self._kind: Any = Served if is_url else InProcess
        self._environment = environment.rstrip("/") if is_url else environment
        self.size, self.invalid_reward, self._same_start = checked_size(size), invalid_reward, same_start
        self._show = [show] if isinstance(show, str) else show
        self.actions = Actions(self._kind.action_schema(self._environment))
        self._starts: dict[str, int] = {}

    def tasks(self) -> Iterator[tuple[str, Row]]:
        return ((str(seed), {"seed": seed}) for seed in range(self.size))

    def __call__(self) -> "_Episode":
        return _Episode(self)

    def open(self) -> Session:
        return self._kind(self._environment)

    def text_of(self, result: Result) -> str:
        """A lone text stands as it is, and anything else is JSON."""
        observation = result["observation"]
        shown = {name: value for name, value in observation.items() if name != "metadata"} or observation
        if self._show:
            shown = {name: observation[name] for name in self._show if name in observation}
            if not shown:
                raise InputError(f"`show` names none of the observation's fields: {', '.join(observation)}.")
        values = [value for value in shown.values() if value not in (None, {})]
        if len(values) <= 1 and all(isinstance(value, str) for value in values):
            return "".join(values)
        return json.dumps(shown, ensure_ascii=False)

    def check_start(self, options: dict[str, Any], text: str) -> None:
        if self._same_start and self._starts.setdefault(ascii(options), hash(text)) != hash(text):
            raise InputError(
                f"two episodes with {options} began differently, so a group would not share its task. Have `reset` "
                "follow its `seed`, choose the fields to `show`, or accept this with `same_start=false`."
            )


class Actions:
    """How the model writes an action: as plain text if that is all an action needs, and else as JSON."""

    def __init__(self, schema: dict[str, Any]) -> None:
        fields = {name: field for name, field in schema.get("properties", {}).items() if name != "metadata"}
        self._schema = {name: schema[name] for name in ("$defs", "required") if name in schema} | {"properties": fields}
        self.are_tool_calls = {"tool_name", "arguments"} <= fields.keys()
        self._text_field = None
        if len(fields) == 1:
            ((name, field),) = fields.items()
            self._text_field = name if field.get("type") == "string" and "enum" not in field else None

    def instruction(self, session: Session) -> str:
        if self.are_tool_calls:
            tools = json.dumps(session.step({"type": "list_tools"})["observation"]["tools"], ensure_ascii=False)
            return f'Reply with one call, as {{"tool_name": ..., "arguments": {{...}}}}. The tools are: {tools}'
        if self._text_field:
            return ""
        return f"Reply with one action, as a JSON object with this schema: {json.dumps(self._schema)}"

    def read(self, reply: str) -> dict[str, Any]:
        reply = reply.rpartition("</think>")[2].strip()
        if self._text_field:
            return {self._text_field: reply}
        with suppress(ValueError, RecursionError):
            action, _ = json.JSONDecoder().raw_decode(reply, reply.index("{"))
            return action | {"type": "call_tool"} if self.are_tool_calls else action
        raise InvalidAction("the reply holds no JSON object")


class _Episode(HoldsSession):
    def __init__(self, suite: OpenEnv) -> None:
        self._suite, self._open = suite, ExitStack()

    def reset(self, **row: Any) -> str:
        options = {name: value for name, value in row.items() if name not in NOT_FOR_RESET}
        self._session = self._open.enter_context(closing(self._suite.open()))
        try:
            text = self._suite.text_of(self._session.reset(options))
            self._suite.check_start(options, text)
            text = "\n\n".join(filter(None, [text, self._suite.actions.instruction(self._session)]))
        except Exception:
            self._open.close()
            raise
        return f"\n\n{text}" if text and row["prompt"][-1]["content"] else text

    def step(self, reply: str) -> tuple[str, float | None, bool]:
        try:
            result = self._session.step(self._suite.actions.read(reply))
        except InvalidAction as error:
            return f"That is not a valid action: {error}", self._suite.invalid_reward, False
        # An episode that ends before its first reward has earned 0, and must not go unscored.
        return self._suite.text_of(result), result.get("reward") or 0.0, bool(result.get("done"))

    def get_reward(self) -> None:
        """This is called when the episode has ended, for whatever reason."""
        self._open.close()

    def _give_up(self) -> None:
        with suppress(Exception):  # which would hide the reason for giving up
            self._open.close()
