"""The position of a method that generates in its prompts."""

from collections.abc import Iterator
from itertools import islice

from trl_ext.sequences import Example
from trl_ext.trainers.run.data import TrainingData


class PromptCursor:
    """Draws batches of prompts through all epochs. `drawn` is all that is needed to resume it."""

    def __init__(self, data: TrainingData, batch_size: int) -> None:
        self.drawn = 0  # batches
        self._data, self._batch_size = data, batch_size
        self._batches: Iterator[list[Example]] | None = None

    @property
    def batches_per_epoch(self) -> int | None:
        if self._data.is_stream:
            return None
        return len(self._data.train_loader(self._batch_size, 1))  # type: ignore[arg-type]

    def seek(self, drawn: int) -> None:
        self.drawn, self._batches = drawn, None

    def draw(self, batches: int = 1) -> list[Example]:
        """All processes call this together."""
        if self._batches is None:
            self._batches = self._data.train_loader(self._batch_size, 1).from_batch(self.drawn)
        examples = [example for batch in islice(self._batches, batches) for example in batch]
        if self._data.is_stream:
            self._data.check_same_rows(examples)
        self.drawn += batches
        return examples
