"""Make a reward of verl's `compute_score`, which scores one completion at a time."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from trl_ext.errors import InputError
from trl_ext.rewards.calling import name_of
from trl_ext.rewards.texts import Text, reply_of


def is_compute_score(function: Callable[..., Any]) -> bool:
    return "solution_str" in inspect.signature(function).parameters


def from_compute_score(function: Callable[..., Any]) -> Callable[..., Any]:
    parameters = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())

    def reward(
        completions: list[Text],
        answer: list[Any],
        data_source: list[Any] | None = None,
        extra_info: list[Any] | None = None,
    ) -> list[Any] | Awaitable[list[Any]]:
        results = []
        for row, completion in enumerate(completions):
            inputs = {
                "data_source": data_source[row] if data_source else None,
                "solution_str": reply_of(completion),
                "ground_truth": answer[row],
                "extra_info": (extra_info[row] if extra_info else None) or {},
            }
            results.append(function(**{name: inputs[name] for name in inputs if takes_all or name in parameters}))
        return _awaited(results) if any(map(inspect.isawaitable, results)) else list(map(_score, results))

    reward.__name__ = name_of(function)
    return reward


async def _awaited(results: list[Any]) -> list[Any]:
    return list(map(_score, await asyncio.gather(*results)))


def _score(result: Any) -> Any:
    if not isinstance(result, Mapping):
        return result
    if "score" not in result:
        raise InputError(f"It returned a dict without `score`. Its keys: {', '.join(map(str, result))}.")
    return result["score"]
