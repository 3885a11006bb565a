"""Methods that use a number for each answer, where the rows have one."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from trl_ext import objectives
from trl_ext.data.examples import Reader
from trl_ext.data.layouts import Row, number_of
from trl_ext.data.problems import RowError, UnusableRow
from trl_ext.objectives import Pairs
from trl_ext.options import NOT_NEGATIVE, option
from trl_ext.step.batch import Batch
from trl_ext.trainers.paired import PairedConfig, PairedTrainer


def read_sides(row: Row, kind: str) -> tuple[float, float] | None:
    """From `chosen_KIND` and `rejected_KIND`, or UltraFeedback's `KIND_chosen` and `KIND_rejected`."""
    for pattern in (f"{{}}_{kind}", f"{kind}_{{}}"):
        chosen, rejected = pattern.format("chosen"), pattern.format("rejected")
        if any(row.get(name) not in (None, "") for name in (chosen, rejected)):
            return number_of(row.get(chosen), chosen), number_of(row.get(rejected), rejected)
    return None


@dataclass
class ODPOConfig(PairedConfig):
    """The options of `ODPOTrainer`."""

    alpha: float = option(1.0, "The scale of the log of the gap in score.", NOT_NEGATIVE)
    offset: float = option(1.0, "The margin asked of pairs that have no scores.", NOT_NEGATIVE)


class ODPOTrainer(PairedTrainer):
    """Asks for a margin that grows with the gap in score."""

    config_class = ODPOConfig

    @classmethod
    def reader_for(cls, args: Any) -> Reader:
        return replace(super().reader_for(args), numbers=cls._read_gap)

    def pair_loss(self, pairs: Pairs, batch: Batch) -> Tensor:
        (gaps,) = batch.numbers
        scored = self.loss.call(
            objectives.odpo, pairs, chosen_score=gaps.nan_to_num(1.0), rejected_score=torch.zeros_like(gaps)
        )
        return torch.where(gaps.isnan(), self.loss.call(objectives.odpo, pairs), scored)

    @staticmethod
    def _read_gap(row: Row) -> tuple[float]:
        chosen, rejected = read_sides(row, "score") or (math.nan, math.nan)
        if chosen <= rejected:
            raise UnusableRow("`chosen_score` is not above `rejected_score`")
        return (chosen - rejected,)


@dataclass
class SPPOConfig(PairedConfig):
    """The options of `SPPOTrainer`."""


class SPPOTrainer(PairedTrainer):
    """Regresses each answer's log-ratio on its chance of winning."""

    config_class = SPPOConfig

    @classmethod
    def reader_for(cls, args: Any) -> Reader:
        return replace(super().reader_for(args), numbers=cls._read_chances)

    def pair_loss(self, pairs: Pairs, batch: Batch) -> Tensor:
        chosen, rejected = batch.numbers
        return self.loss.call(objectives.sppo, pairs, chosen_prob=chosen, rejected_prob=rejected)

    @staticmethod
    def _read_chances(row: Row) -> tuple[float, float]:
        chances = read_sides(row, "prob") or (1.0, 0.0)
        if not all(0 <= chance <= 1 for chance in chances):
            raise RowError("`chosen_prob` and `rejected_prob` must be from 0 to 1")
        return chances
