"""Compare the tool calls that a model would make with those of a logged conversation."""

import json
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from trl_ext.data.encoding import PROMPT_FIELDS
from trl_ext.data.messages import Message, is_trained
from trl_ext.data.problems import RowError
from trl_ext.data.prompt_keys import episode_of
from trl_ext.errors import logger
from trl_ext.evaluation.cases import Case
from trl_ext.evaluation.observing import Observer
from trl_ext.evaluation.statistics import mean_of_known
from trl_ext.generation.tools import CallParser

Calls = list[dict[str, Any]]  # each with its `name` and `arguments`


class Turn(NamedTuple):
    logged: Calls
    made: Calls


def good_turns(case: Case) -> Iterator[tuple[Case, Calls]]:
    """Each turn of the assistant that is an example to follow: the conversation before it, and its calls."""
    values = case.values
    if not isinstance(values.get("prompt"), list) or not values.get("label", True):
        return
    messages = [*values["prompt"], *(values.get("chosen") or values.get("completion") or ())]
    shared = {name: values[name] for name in PROMPT_FIELDS if name in values}
    first = len(values["prompt"]) if episode_of(values) else 1  # a logged call's earlier turns are calls of their own
    for place, message in enumerate(messages):
        if place >= first and is_trained(message):
            yield Case(case.where, shared | {"prompt": messages[:place]}, {}), _calls_of(message)


def replay(observer: Observer, cases: list[Case]) -> list[list[Turn]]:
    """The model writes each turn after the logged ones before it, so one mistake does not spoil the rest."""
    model, parse = observer.model, CallParser(observer.model.tokenizer)
    asked = []
    for number, case in enumerate(cases):
        for before, logged in good_turns(case):
            try:
                asked.append((number, before, list(model.prompt(before.values, 0, 1).tokens), logged))
            except RowError as error:
                logger.warning(f"A turn of {case.where} is not scored, since {error}.")
    turns: list[list[Turn]] = [[] for _ in cases]
    groups = observer.answers([before for _, before, _, _ in asked])
    for (number, before, context, logged), group in zip(asked, groups, strict=True):
        for answer in group:
            message = parse(answer.text, answer.tokens, context, before.values.get("tools") or [])
            turns[number].append(Turn(logged, _calls_of(message)))
    return turns


def call_measures(turns: list[Turn]) -> dict[str, float | None]:
    with_calls = [turn for turn in turns if turn.logged]
    outcomes = {
        "tool_names": [_names(turn.made) == _names(turn.logged) for turn in with_calls],
        "tool_arguments": [_whole(turn.made) == _whole(turn.logged) for turn in with_calls],
        "tool_needless": [bool(turn.made) for turn in turns if not turn.logged],
    }
    return {name: mean_of_known(list(map(float, values))) for name, values in outcomes.items() if values}


def _calls_of(message: Message) -> Calls:
    functions = (call["function"] for call in message.get("tool_calls", ()))
    return [{"name": function["name"], "arguments": function.get("arguments") or {}} for function in functions]


def _names(calls: Calls) -> Counter[str]:
    return Counter(call["name"] for call in calls)


def _whole(calls: Calls) -> Counter[str]:
    """The order of calls and of keys does not count, and 2.0 is 2."""
    plain = json.loads(json.dumps(calls), parse_float=lambda text: int(x) if (x := float(text)).is_integer() else x)
    return Counter(json.dumps(call, sort_keys=True) for call in plain)
