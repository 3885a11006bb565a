"""Estimate what each row of a step costs a model, and pack the rows by that."""

from collections.abc import Callable
from dataclasses import dataclass
from math import ceil
from typing import Any

import numpy as np
import torch

from trl_ext.engine import limits
from trl_ext.engine.media import sharing_media
from trl_ext.engine.packs import Packer, Plan
from trl_ext.sequences import TokenSequence

# On a CPU, larger packs fall out of the cache and smaller ones repeat the work that is done per weight.
CPU_PACK_TOKENS = 1024


@dataclass(frozen=True)
class Planner:
    config: Any
    device: torch.device
    uses_trees: bool
    has_language_head: bool
    takes_media: bool
    row_of: Callable[[TokenSequence], np.ndarray]  # the tokens of a sequence that are computed
    runs_alone: Callable[[np.ndarray], bool]

    def plan(
        self,
        sequences: list[TokenSequence],
        groups: list[list[int]],
        *,
        min_packs: int = 1,
        budget: int | None = None,
        processes: int = 1,
    ) -> Plan:
        """Pack `sequences`. Each of `groups` holds the indices of sequences that should share a pack."""
        largest = limits.largest_pack(self.config) if self.uses_trees else None
        rows = [self.row_of(sequence) for sequence in sequences]
        if any(sequence.media for sequence in sequences):
            rows = [sequence.identities(len(row)) for row, sequence in zip(rows, sequences, strict=True)]
        if self.takes_media and self.uses_trees and budget is None:
            groups = sharing_media(groups, sequences, ceil(len(groups) / min_packs))
        costs = self._costs(
            np.array([len(row) for row in rows]), np.array([sequence.num_scored for sequence in sequences])
        )
        packer = Packer(rows, costs, not self.uses_trees, self.runs_alone)
        return packer.plan(
            groups,
            min_packs=min_packs,
            target=CPU_PACK_TOKENS if self.device.type == "cpu" and budget is None else None,
            budget=min(filter(None, (budget, largest)), default=None),
            processes=processes,
        )

    def _costs(self, lengths: np.ndarray, scored: np.ndarray) -> np.ndarray:
        """The cost of each row's attention and head. The unit is one token's pass through the layers' weights.

        A layer of width `w` has about `12 w²` weights.
        """
        width, layers = getattr(self.config, "hidden_size", 1024), getattr(self.config, "num_hidden_layers", 24)
        head = scored * self.config.vocab_size / layers if self.has_language_head else 0
        return ((lengths**2 + head) / (12 * width)).round().astype(np.int64)
