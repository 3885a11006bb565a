"""The reference's log-probabilities for a step: scored in windows ahead where the rows are known, and else live."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from accelerate.utils import broadcast, broadcast_object_list
from torch import Tensor
from tqdm.auto import tqdm

from trl_ext.models.reference import Reference
from trl_ext.models.score_cache import ScoreCache
from trl_ext.step.batch import Step
from trl_ext.step.schedule import Schedule

# A run whose rows all fit into the first window never keeps the reference's weights. A later window is long enough
# to pay for fetching them, and short enough that a run which is told to stop can save in time.
FIRST_WINDOW_SECONDS, WINDOW_SECONDS = 10.0, 20.0


class ReferenceScores:
    """All processes call each method together. Only the first opens the cache, so nodes need share no disk.

    Args:
        score: Gives a step's log-probabilities under the policy or a second model, at some batch size.
        precision: What the scores depend on besides weights and tokens. `None` turns the cache and the windows off.
        by_step: A row's scores depend on the rest of its step.
    """

    def __init__(
        self,
        reference: Reference,
        score: Callable[[Any, Step, int], Tensor],
        accelerator: Any,
        precision: str | None,
        by_step: bool,
    ) -> None:
        self.reference = reference
        self.is_live = precision is None
        self._score_with = score
        self._accelerator = accelerator
        key = f"{reference.fingerprint} {reference.settings} {precision}"
        self._cache = ScoreCache(key, by_step) if precision is not None and accelerator.is_main_process else None
        self._schedules: list[Schedule] = []  # that of training, and those of the run's evaluations
        self._on_a_miss: Callable[[], Any] | None = None
        self._is_quiet = True

    def begin_run(self, schedules: list[Schedule], position: int, is_quiet: bool) -> None:
        """Score the first window, which begins with the step `position`."""
        self._schedules, self._is_quiet = schedules, is_quiet
        if not self._score_for_run(position, FIRST_WINDOW_SECONDS) and not self.reference.policy_has_moved:
            self.reference.keep(is_parked=True)

    @contextmanager
    def training(self, position: int) -> Iterator[None]:
        """The context for making the run's step with this number."""
        with self._scoring_ahead_by(lambda: self._schedules and self._score_for_run(position, WINDOW_SECONDS)):
            yield

    @contextmanager
    def evaluating(self, schedule: Schedule) -> Iterator[None]:
        with self._scoring_ahead_by(lambda: self._score_window([(schedule, 0)], math.inf)):
            yield

    def logps(self, step: Step, batch_size: int) -> Tensor:
        values = self._cached(step)
        if values is None and self._on_a_miss:
            self._on_a_miss()
            values = self._cached(step)
        if values is None:
            with self.reference.model() as model:
                values = self._score(model, step, batch_size)
            if self._cache:
                self._cache.commit()
        return values

    @contextmanager
    def _scoring_ahead_by(self, action: Callable[[], Any]) -> Iterator[None]:
        earlier, self._on_a_miss = self._on_a_miss, action
        try:
            yield
        finally:
            self._on_a_miss = earlier

    def _score_for_run(self, position: int, seconds: float) -> bool:
        training, *evaluations = self._schedules
        if is_done := self._score_window([(training, position), *((schedule, 0) for schedule in evaluations)], seconds):
            self.reference.release()
        return is_done

    def _score_window(self, starts: list[tuple[Schedule, int]], seconds: float) -> bool:
        """With one change of weights, and one commit. Returns whether it came to the end of all schedules."""
        upcoming = ((schedule, numbers) for schedule, position in starts for numbers in schedule.upcoming(position))
        deadline, model = time.monotonic() + seconds, None
        with ExitStack() as stack:
            bar = tqdm(desc="Scoring the reference", unit=" steps", delay=1, leave=False, disable=self._is_quiet)
            stack.enter_context(bar)
            if self._cache:
                stack.callback(self._cache.commit)
            for count, (schedule, numbers) in enumerate(upcoming):
                if count and broadcast_object_list([time.monotonic() > deadline])[0]:
                    return False
                for step in map(schedule.take, numbers):
                    if self._cached(step) is None:
                        model = model or stack.enter_context(self.reference.model())
                        self._score(model, step, schedule.batch_size)
                    bar.update()
        return True

    def _score(self, model: Any, step: Step, batch_size: int) -> Tensor:
        logps = self._score_with(model, step, batch_size)
        if self._cache:
            self._cache.add(step.examples, logps.cpu().numpy())
        return logps

    def _cached(self, step: Step) -> Tensor | None:
        if self.is_live:
            return None
        found, device = self._cache.get(step.examples) if self._cache else None, self._accelerator.device
        if not broadcast_object_list([found is not None])[0]:
            return None
        values = torch.empty(step.num_scored, device=device) if found is None else torch.from_numpy(found).to(device)
        return broadcast(values)
