"""A different reward for each kind of row."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from trl_ext.errors import InputError, did_you_mean, printable
from trl_ext.rewards.calling import NeedsSetUp, Scores, require, rows_by
from trl_ext.rewards.lookup import find_reward

if TYPE_CHECKING:  # so that importing a reward does not import torch
    from trl_ext.runtime import Runtime


class Router(NeedsSetUp):
    """Gives each row to the reward that `routes` has for its value in `column`.

    Args:
        routes: Any kind of reward for each value, or None for rows that are not to be scored.
        default: The reward for other values. Without it they are an error.
    """

    def __init__(self, column: str, routes: Mapping[Any, Any], default: Any = None) -> None:
        self.__name__ = f"by_{column}"
        self._column = column
        self._routes = {value: None if given is None else find_reward(given) for value, given in routes.items()}
        self._default = None if default is None else find_reward(default)

    def set_up(self, runtime: "Runtime", template_options: dict[str, Any]) -> None:
        for reward in filter(None, [*self._routes.values(), self._default]):
            reward.set_up(runtime, template_options)

    def __call__(self, **inputs: Any) -> Scores:
        require(self.__name__, self._column, inputs)
        count = len(inputs["completions"])
        extras: dict[str, list[Any]] = {}

        def logger_of(rows: list[int]) -> Callable[[str, list[Any]], None]:
            def log_extra(column: str, values: list[Any]) -> None:
                for row, value in zip(rows, values, strict=True):
                    extras.setdefault(column, [None] * count)[row] = value

            return log_extra

        started = []
        for reward, rows in rows_by(list(map(self._reward_for, inputs[self._column]))).items():
            if reward is not None:
                subset = {
                    key: [given[row] for row in rows] if isinstance(given, list) else given
                    for key, given in inputs.items()
                }
                started.append((rows, reward.start(subset | {"log_extra": logger_of(rows)})))
        scores = {row: score for rows, finish in started for row, score in zip(rows, finish(), strict=True)}
        if "log_extra" in inputs:
            for column, values in extras.items():
                inputs["log_extra"](column, values)
        return list(map(scores.get, range(count)))

    def _reward_for(self, value: Any) -> Any:
        if value not in self._routes and self._default is None:
            known = list(map(str, self._routes))
            raise InputError(
                f"A row's `{self._column}` is {printable(repr(value))}, and the routes are {', '.join(known)}."
                f"{did_you_mean(str(value), known)} Add a route for it, or a `default`."
            )
        return self._routes.get(value, self._default)
