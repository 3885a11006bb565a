"""Losses that call a function from `trl_ext.objectives` on whole answers."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, fields, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trl_ext.errors import InputError, did_you_mean
from trl_ext.objectives import Answers, Running
from trl_ext.options import POSITIVE, option
from trl_ext.step.batch import Batch
from trl_ext.trainers.config import ReferenceConfig
from trl_ext.trainers.learner.needs import Needs
from trl_ext.trainers.learner.policy import Policy
from trl_ext.trainers.losses.loss import Loss
from trl_ext.trainers.run.stateful import State

Objective = Callable[..., Tensor]


@dataclass
class ObjectiveConfig(ReferenceConfig):
    learning_rate: float = option(1e-6, "The peak learning rate.")
    beta: float = option(0.1, "The scale of the rewards. With a reference, how strongly it holds the policy.", POSITIVE)

    def users_fields(self) -> list[str]:
        """Those that the user's own config classes add."""
        ours = [kind for kind in type(self).__mro__ if kind.__module__.startswith("trl_ext.")]
        known = {name for kind in ours for name in getattr(kind, "__dataclass_fields__", ())}
        return [item.name for item in fields(self) if item.name not in known]


class ObjectiveLoss(Loss):
    """Fills an objective's parameters, and keeps the running statistics of those that have a parameter `state`."""

    def __init__(self, policy: Policy, needs: Needs) -> None:
        self.policy, self.needs = policy, needs
        self.args = policy.run.args
        self._running: dict[str, Running] = {}
        self._updated: dict[str, Running] = {}  # by the current step, and kept if that turns out finite
        self._checked: set[Objective] = set()

    def call(self, objective: Objective, *inputs: Any, **given: Any) -> Tensor:
        """Parameters that are not `given` come from the config's fields of the same names."""
        parameters = inspect.signature(objective).parameters
        if objective not in self._checked:
            self.check_parameters(objective, len(inputs), given)
            self._checked.add(objective)
        options = {name: getattr(self.args, name) for name in parameters if hasattr(self.args, name)}
        if "state" in parameters and "state" not in given:
            options["state"] = self._state_for(objective.__name__)
        return objective(*inputs, **options | given)

    def check_parameters(self, objective: Objective, inputs: int, given: Iterable[str] = ()) -> None:
        """With a misspelt name on either side, the objective would run on its default."""
        parameters, config = inspect.signature(objective).parameters, type(self.args).__name__
        meant = [name for name in ("beta", *self.args.users_fields()) if name not in parameters]
        for name, parameter in list(parameters.items())[inputs:]:
            if name in ("state", *given) or parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
                continue
            is_misspelt = get_close_matches(name, meant, cutoff=0.75)
            if not hasattr(self.args, name) and (parameter.default is parameter.empty or is_misspelt):
                raise InputError(
                    f"The objective takes `{name}`, and {config} has no such field.{did_you_mean(name, meant)}"
                )

    def on_step_end(self) -> None:
        if not self.policy.run.metrics.skipped_in_a_row:
            self._running |= self._updated
        self._updated = {}

    def state_dict(self, checkpoint: Path) -> State:
        return {"running": {name: asdict(state) for name, state in self._running.items()}}

    def load_state_dict(self, state: State, checkpoint: Path | None) -> None:
        self._running = {name: Running(**values) for name, values in state.get("running", {}).items()}
        self._updated = {}

    def _state_for(self, name: str) -> Running:
        if self.needs.coupling != "step":
            raise InputError(
                'An objective with `state` must see the whole step. Set `coupling = "step"` on its trainer.'
            )
        state = replace(self._running.get(name, Running()), frozen=not self.policy.model.training)
        if not state.frozen:  # a step's first call has all its rows; later ones are for the metrics
            self._updated.setdefault(name, state)
        return state


def takes(objective: Objective, parameter: str) -> bool:
    return parameter in inspect.signature(objective).parameters


def answers_of(batch: Batch) -> Answers:
    """One row for each sequence."""
    rows, logps = batch.rows, batch.scores.logps
    reference = None if batch.reference is None else rows(batch.reference)
    return Answers(
        rows(logps), rows(torch.ones_like(logps, dtype=torch.bool)), reference, rows(batch.scores.log_sum_sq)
    )
