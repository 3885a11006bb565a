"""The weight of the KL from the reference."""

from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from trl_ext.trainers.run.lifecycle import Run
from trl_ext.trainers.run.stateful import State, Stateful

LARGEST_ERROR = 0.2


class KLController(Stateful):
    """Keeps the coefficient fixed."""

    def __init__(self, run: Run, coefficient: float) -> None:
        self.run, self.coefficient = run, coefficient

    def observe(self, per_token: Tensor, completions: int) -> None:
        """Called with a round's KL, where that is taken off the rewards."""
        self.run.metrics.add({"kl": per_token})


class AdaptiveKLController(KLController):
    """Moves the coefficient toward a `target` KL per completion, if there is one (Ziegler 2019, arXiv 1909.08593)."""

    def __init__(self, run: Run, coefficient: float, target: float | None, horizon: int) -> None:
        super().__init__(run, coefficient)
        self._first, self._target, self._horizon = coefficient, target, horizon

    def observe(self, per_token: Tensor, completions: int) -> None:
        super().observe(per_token, completions)
        self.run.metrics.add({"kl_coef": torch.tensor(self.coefficient)})
        if self._target and not self.run.metrics.is_evaluating:
            error = per_token.sum().item() / completions / self._target - 1
            self.coefficient *= 1 + float(np.clip(error, -LARGEST_ERROR, LARGEST_ERROR)) * completions / self._horizon

    def snapshot(self, undo: ExitStack) -> None:
        undo.callback(setattr, self, "coefficient", self.coefficient)

    def state_dict(self, checkpoint: Path) -> State:
        return {"kl_coef": self.coefficient}

    def load_state_dict(self, state: State, checkpoint: Path | None) -> None:
        self.coefficient = state["kl_coef"] if checkpoint and self._target else self._first
