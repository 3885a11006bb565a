"""Trainers whose loss is a function from `trl_ext.objectives` on whole answers."""

import inspect
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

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

    def call(self, objective: Objective, *inputs: Any, **given: Any) -> Tensor:
        """Fill an objective's parameters from the config's fields of the same names, and `state` from the run."""
        parameters = inspect.signature(objective).parameters
        options = {name: getattr(self.args, name) for name in parameters if hasattr(self.args, name)}
        if "state" in parameters:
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
