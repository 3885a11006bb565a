"""Methods against the bias toward long answers."""

from dataclasses import dataclass

import torch
from torch import Tensor

from trl_ext import objectives
from trl_ext.engine.attention.spans import to_device
from trl_ext.objectives import Pairs
from trl_ext.options import NOT_NEGATIVE, option
from trl_ext.step.batch import Batch
from trl_ext.trainers.paired import PairedConfig, PairedTrainer


@dataclass
class RDPOConfig(PairedConfig):
    """The options of `RDPOTrainer`."""

    alpha: float = option(0.02, "The reward taken off for each token.", NOT_NEGATIVE)


class RDPOTrainer(PairedTrainer):
    """Takes the advantage of length out of the margin."""

    config_class = RDPOConfig
    objective = objectives.r_dpo


@dataclass
class SamPOConfig(PairedConfig):
    """The options of `SamPOTrainer`."""


class SamPOTrainer(PairedTrainer):
    """Compares equally many tokens of each answer."""

    config_class = SamPOConfig

    def pair_loss(self, pairs: Pairs, batch: Batch) -> Tensor:
        keep = torch.zeros(2, *pairs.chosen.mask.shape, dtype=torch.bool)
        for index, example in enumerate(batch.examples):
            lengths, generator = (
                [side.num_scored for side in example.sequences],
                self.lifecycle.random_generator(example.row),
            )
            for side, length in enumerate(lengths):
                keep[side, index, torch.randperm(length, generator=generator)[: min(lengths)]] = True
        chosen, rejected = to_device(keep.numpy(), pairs.chosen.mask.device, torch.bool)
        return self.loss.call(objectives.sampo, pairs, chosen_keep=chosen, rejected_keep=rejected)
