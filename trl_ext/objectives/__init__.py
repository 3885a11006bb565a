"""Losses as pure functions of tensors. Each returns one value per pair or token; the trainer averages them."""

from trl_ext.objectives.pairs import Answers, Pairs
from trl_ext.objectives.preference import dpo
from trl_ext.objectives.supervised import dft, nll

__all__ = ["Answers", "Pairs", "dft", "dpo", "nll"]
