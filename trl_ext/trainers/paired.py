"""Trainers on chosen and rejected answers."""

import inspect
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from torch import Tensor

from trl_ext.errors import InputError, did_you_mean
from trl_ext.objectives import Answers, Pairs
from trl_ext.step.batch import Batch
from trl_ext.step.runner import Coupling
from trl_ext.trainers.objective import Objective, ObjectiveConfig, ObjectiveTrainer

FLIPPED = "The share of preferences taken to be flipped."


@dataclass
class PairedConfig(ObjectiveConfig):
    """The options that all preference methods share."""


class PairedTrainer(ObjectiveTrainer):
    """A preference method is a subclass that names its `config_class` and its `objective`.

    The objective takes `Pairs` and returns a loss for each. Its other parameters are filled from the config's fields
    of the same names, and a parameter `state` with running statistics that are kept in checkpoints.
    Set `needs_reference = False` if it has no use for one, and `coupling = "step"` if it compares pairs.
    """

    config_class: ClassVar[type[PairedConfig]] = PairedConfig
    objective: ClassVar[Objective]
    task = "preference"

    def setup(self) -> None:
        super().setup()
        if not hasattr(type(self), "objective") or type(self).pair_loss is not PairedTrainer.pair_loss:
            return
        self.check_parameters(type(self).objective, inputs=1)
        own_classes = [kind for kind in type(self).__mro__ if issubclass(kind, PairedTrainer)][:-1]
        has_other_readers = any(
            inspect.isfunction(member) or isinstance(member, property)
            for kind in own_classes
            for name, member in vars(kind).items()
            if name != "objective"
        )
        parameters = list(inspect.signature(type(self).objective).parameters)[1:]
        for name in () if has_other_readers else self.own_fields():
            if name not in parameters:
                raise InputError(
                    f"{type(self.args).__name__} has the field `{name}`, which the objective does not take."
                    f"{did_you_mean(name, parameters)} Put a script's own options into another dataclass."
                )

    def loss_coupling(self) -> Coupling:
        """Running statistics are those of whole steps."""
        objective = getattr(type(self), "objective", None)
        return "step" if objective and "state" in inspect.signature(objective).parameters else self.coupling

    def pair_loss(self, pairs: Pairs, batch: Batch) -> Tensor:
        """Override this to give the objective more than the config holds."""
        return self.call(type(self).objective, pairs)

    def reward(self, answers: Answers) -> Tensor:
        """What the metrics report."""
        return self.args.beta * (answers.log_ratio if self.uses_reference else answers.mean_logp)

    def pairs_of(self, batch: Batch) -> Pairs:
        answers, step = self.answers_of(batch), batch.step
        return Pairs(answers[0::2], answers[1::2], float(step.layout(batch.layout.device).lengths[::2].mean()))

    def batch_loss(self, batch: Batch) -> Tensor:
        return self.pair_loss(self.pairs_of(batch), batch).sum()

    def batch_metrics(self, batch: Batch) -> dict[str, Tensor]:
        pairs, scores = self.pairs_of(batch), batch.scores
        chosen, rejected = self.reward(pairs.chosen), self.reward(pairs.rejected)
        in_chosen, in_rejected = (batch.layout.places(np.arange(side, len(scores.lengths), 2)) for side in (0, 1))
        return {
            "entropy": scores.entropies,
            "logits/chosen": scores.mean_logits[in_chosen],
            "logits/rejected": scores.mean_logits[in_rejected],
            "mean_token_accuracy": scores.is_top1[in_chosen],
            "rewards/chosen": chosen,
            "rewards/rejected": rejected,
            "rewards/accuracies": chosen > rejected,
            "rewards/margins": chosen - rejected,
            "logps/chosen": pairs.chosen.logp,
            "logps/rejected": pairs.rejected.logp,
        }
