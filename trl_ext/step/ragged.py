"""Index the tokens of many sequences at once."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from trl_ext.engine.attention.spans import to_device


class Ragged:
    """The layout of a tensor that has a value for each token, one sequence after the other.

    The host only handles a number for each sequence. No method waits for the device, or loops over the sequences.
    """

    def __init__(self, lengths: Sequence[int] | np.ndarray, device: torch.device) -> None:
        self.lengths = np.asarray(lengths, dtype=np.int64)
        self.starts = self.lengths.cumsum() - self.lengths
        self.size = int(self.lengths.sum())
        self.width = int(self.lengths.max(initial=0))
        self.device = device

    def repeat(self, values: Tensor) -> Tensor:
        """From a value for each sequence, one for each token."""
        return values.repeat_interleave(self._repeats, dim=0, output_size=self.size)

    def rows(self, values: Tensor) -> Tensor:
        """One row for each sequence, padded with zeros."""
        shape = len(self.lengths), self.width, *values.shape[1:]
        return values.new_zeros(shape).flatten(0, 1).index_copy_(0, self._places_in_rows, values).view(shape)

    def flat(self, rows: Tensor) -> Tensor:
        """The opposite of `rows`."""
        return rows.flatten(0, 1).index_select(0, self._places_in_rows)

    def places(self, indices: Sequence[int] | np.ndarray) -> Tensor:
        """Where the tokens of these sequences lie."""
        chosen = np.asarray(indices, dtype=np.int64)
        return Ragged(self.lengths[chosen], self.device)._counting_from(self.starts[chosen])

    @cached_property
    def _repeats(self) -> Tensor:
        return to_device(self.lengths, self.device)

    @cached_property
    def _places_in_rows(self) -> Tensor:
        return self._counting_from(np.arange(len(self.lengths)) * self.width)

    def _counting_from(self, firsts: np.ndarray) -> Tensor:
        """For each token, its sequence's number in `firsts` plus its place in that sequence."""
        return self.repeat(to_device(firsts - self.starts, self.device)) + torch.arange(self.size, device=self.device)
