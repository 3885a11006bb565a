"""The order in which a frozen model scores a fixed data set, ahead of the steps that need it."""

from collections.abc import Callable, Iterator
from functools import lru_cache
from math import ceil

import numpy as np

from trl_ext.sequences import Example
from trl_ext.step.batch import Step
from trl_ext.step.loader import FixedLoader

NEVER = np.iinfo(np.int64).max


class Schedule:
    """A row is always scored with the rest of the step that first brings it.

    Rounding depends on a row's pack. This way a run gets the same scores wherever it resumes, even with no cache.

    Args:
        steps: How many the run takes from the loader.
        batch_size: On one device.
        make_step: What is to be scored for a step's examples.
        by_step: The scores depend on the whole step, so that no other step serves.
    """

    def __init__(
        self,
        loader: FixedLoader,
        steps: int,
        batch_size: int,
        make_step: Callable[[list[Example]], Step],
        by_step: bool,
    ) -> None:
        self.batch_size = batch_size
        self._loader, self._steps, self._make_step, self._by_step = loader, steps, make_step, by_step
        self._rows_per_step = loader.batch_size * loader.accumulation
        self.steps_per_epoch = max(1, ceil(len(loader) / loader.accumulation))
        self._order = lru_cache(2)(loader.order)
        self._first = np.full(len(loader.dataset), NEVER)  # for each row, the step that first brings it
        self._epochs_noted = 0
        self._taken: set[int] = set()

    def needs(self, position: int) -> list[int]:
        """The steps that must yet be scored before the one with this number can be taken."""
        if self._by_step:
            numbers = [position]
        else:
            self._note_epochs(position // self.steps_per_epoch + 1)
            numbers = sorted(set(self._first[self._indices(position)].tolist()))
        return [number for number in numbers if number not in self._taken]

    def upcoming(self, position: int) -> Iterator[list[int]]:
        """`needs` of each step from this one to the end of the run, where it has any."""
        for later in range(position, self._steps):
            if numbers := self.needs(later):
                yield numbers
            elif later % self.steps_per_epoch == 0 and self._is_complete():
                return

    def take(self, number: int) -> Step:
        self._taken.add(number)
        return self._make_step(self._loader.examples(self._indices(number)))

    def _is_complete(self) -> bool:
        return not self._by_step and self._taken.issuperset(np.unique(self._first).tolist())

    def _indices(self, number: int) -> np.ndarray:
        epoch, place = divmod(number, self.steps_per_epoch)
        return self._order(epoch)[place * self._rows_per_step : (place + 1) * self._rows_per_step]

    def _note_epochs(self, epochs: int) -> None:
        while self._epochs_noted < epochs and (self._first == NEVER).any():
            order = self._order(self._epochs_noted)
            steps = self._epochs_noted * self.steps_per_epoch + np.arange(len(order)) // self._rows_per_step
            np.minimum.at(self._first, order, steps)
            self._epochs_noted += 1
        self._epochs_noted = max(self._epochs_noted, epochs)
