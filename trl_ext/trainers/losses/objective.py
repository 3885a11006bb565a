"""Trainers whose loss is a function from `trl_ext.objectives` on whole answers."""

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
from trl_ext.trainers.referenced import ReferenceConfig, ReferenceTrainer

Objective = Callable[..., Tensor]


@dataclass
class ObjectiveConfig(ReferenceConfig):
    learning_rate: float = option(1e-6, "The peak learning rate.")
    beta: float = option(0.1, "The scale of the rewards. With a reference, how strongly it holds the policy.", POSITIVE)


class ObjectiveTrainer(ReferenceTrainer):
    def setup(self) -> None:
        super().setup()
        self._running: dict[str, Running] = {}
        self._updated: dict[str, Running] = {}
        self._checked: set[Objective] = set()

    def own_fields(self) -> list[str]:
        """Those that the user's own config classes add."""
        ours = [kind for kind in type(self.args).__mro__ if kind.__module__.startswith("trl_ext.")]
        known = {name for kind in ours for name in getattr(kind, "__dataclass_fields__", ())}
        return [item.name for item in fields(self.args) if item.name not in known]

    def check_parameters(self, objective: Objective, inputs: int, given: Iterable[str] = ()) -> None:
        """With a misspelt name on either side, the objective would run on its default."""
        parameters, config = inspect.signature(objective).parameters, type(self.args).__name__
        meant = [name for name in ("beta", *self.own_fields()) if name not in parameters]
        for name, parameter in list(parameters.items())[inputs:]:
            if name in ("state", *given) or parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
                continue
            is_misspelt = get_close_matches(name, meant, cutoff=0.75)
            if not hasattr(self.args, name) and (parameter.default is parameter.empty or is_misspelt):
                raise InputError(
                    f"The objective takes `{name}`, and {config} has no such field.{did_you_mean(name, meant)}"
                )

    def call(self, objective: Objective, *inputs: Any, **given: Any) -> Tensor:
        """Fill an objective's parameters from the config's fields of the same names, and `state` from the run."""
        parameters = inspect.signature(objective).parameters
        if objective not in self._checked:
            self.check_parameters(objective, len(inputs), given)
            self._checked.add(objective)
        options = {name: getattr(self.args, name) for name in parameters if hasattr(self.args, name)}
        if "state" in parameters and "state" not in given:
            if self.loss_coupling() != "step":
                raise InputError(
                    'An objective with `state` must see the whole step. Set `coupling = "step"` on its trainer.'
                )
            state = replace(self._running.get(objective.__name__, Running()), frozen=not self.model.training)
            if not state.frozen:  # a step's first call has all its rows; later ones are for the metrics
                self._updated.setdefault(objective.__name__, state)
            options["state"] = state
        return objective(*inputs, **options | given)

    def answers_of(self, batch: Batch) -> Answers:
        """One row for each sequence."""
        rows = batch.rows
        logps, reference = batch.scores.logps, None if batch.reference is None else rows(batch.reference)
        return Answers(
            rows(logps), rows(torch.ones_like(logps, dtype=torch.bool)), reference, rows(batch.scores.log_sum_sq)
        )

    def after_step(self) -> None:
        super().after_step()
        self._running |= {} if self.skipped_in_a_row else self._updated
        self._updated = {}

    def save_state(self, checkpoint: Path) -> dict[str, Any]:
        return super().save_state(checkpoint) | {
            "running": {name: asdict(state) for name, state in self._running.items()}
        }

    def before_training(self, checkpoint: Path | None, state: dict[str, Any]) -> None:
        super().before_training(checkpoint, state)
        self._running = {name: Running(**values) for name, values in state.get("running", {}).items()}
