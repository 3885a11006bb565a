"""Trainers on chosen and rejected answers."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from trl_ext.objectives import Answers, Pairs
from trl_ext.options import option
from trl_ext.step.batch import Batch
from trl_ext.trainers.referenced import ReferenceConfig, ReferenceTrainer


@dataclass
class PairedConfig(ReferenceConfig):
    learning_rate: float = option(1e-6, "The peak learning rate.")
    beta: float = option(0.1, "How strongly the policy is held to the reference.")

    def validate(self) -> None:
        super().validate()
        self.require("beta", self.beta > 0, "positive")


class PairedTrainer(ReferenceTrainer):
    """A preference method is a subclass with its own `pair_loss`."""

    task = "preference"

    def pair_loss(self, pairs: Pairs) -> Tensor:
        """The loss of each pair."""
        raise NotImplementedError

    def batch_loss(self, batch: Batch) -> Tensor:
        return self.pair_loss(_pairs(batch)).sum()

    def batch_metrics(self, batch: Batch) -> dict[str, Tensor]:
        pairs, scores = _pairs(batch), batch.scores
        chosen, rejected = self.args.beta * pairs.chosen.log_ratio, self.args.beta * pairs.rejected.log_ratio
        mean_logits = scores.by_sequence(scores.mean_logits)
        return {
            "entropy": scores.entropies,
            "logits/chosen": torch.cat(mean_logits[0::2]),
            "logits/rejected": torch.cat(mean_logits[1::2]),
            "mean_token_accuracy": torch.cat(scores.by_sequence(scores.is_top1)[0::2]),
            "rewards/chosen": chosen,
            "rewards/rejected": rejected,
            "rewards/accuracies": chosen > rejected,
            "rewards/margins": chosen - rejected,
            "logps/chosen": pairs.chosen.logp,
            "logps/rejected": pairs.rejected.logp,
        }


def _pairs(batch: Batch) -> Pairs:
    def rows(values: Tensor) -> Tensor:
        return pad_sequence(list(batch.scores.by_sequence(values)), batch_first=True)

    logps = batch.scores.logps
    columns = [
        rows(values)
        for values in (logps, torch.ones_like(logps, dtype=torch.bool), batch.reference)
        if values is not None
    ]
    return Pairs(*(Answers(*(column[side::2] for column in columns)) for side in (0, 1)))
