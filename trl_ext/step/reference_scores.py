"""The reference's log-probabilities for a step: from the cache where they can be, and live where not."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from accelerate.utils import broadcast_object_list
from torch import Tensor

from trl_ext.models.reference import Reference
from trl_ext.models.score_cache import ScoreCache
from trl_ext.step.batch import Step
from trl_ext.step.runner import StepRunner


class ReferenceScores:
    """All processes call each method together. Only the first opens the cache, so nodes need share no disk.

    Args:
        runner_for: Gives the runner for the policy, or for a second model.
        precision: What the scores depend on besides weights and tokens. `None` turns the cache off.
    """

    def __init__(
        self, reference: Reference, runner_for: Callable[[Any], StepRunner], accelerator: Any, precision: str | None
    ) -> None:
        self.reference = reference
        self.is_live = precision is None
        self._runner_for = runner_for
        self._accelerator = accelerator
        is_keeper = precision is not None and accelerator.is_main_process
        self._cache = ScoreCache(f"{reference.fingerprint} {reference.settings} {precision}") if is_keeper else None

    def cached(self, step: Step) -> np.ndarray | None:
        if self.is_live:
            return None
        found = self._cache.get(step.sequences) if self._cache else []
        whole = [values for values in found if values is not None]
        return broadcast_object_list([np.concatenate(whole) if len(whole) == len(step.sequences) else None])[0]

    def logps(self, step: Step, batch_size: int) -> Tensor:
        if (values := self.cached(step)) is None:
            with self.reference.model() as model:
                scores = self._runner_for(model).score(step, batch_size)
            if self._cache:
                self._cache.put(step.sequences, [part.numpy() for part in scores.by_sequence(scores.logps.cpu())])
            return scores.logps
        return torch.from_numpy(values).to(self._accelerator.device)
