"""Methods that need no reference model."""

import math
from dataclasses import dataclass

from torch import Tensor

from trl_ext import objectives
from trl_ext.objectives import Answers
from trl_ext.options import BELOW_HALF, NOT_NEGATIVE, POSITIVE, one_of, option
from trl_ext.trainers.losses.pairs import PairLoss
from trl_ext.trainers.paired import FLIPPED, PairedConfig, PairedTrainer


@dataclass
class ORPOConfig(PairedConfig):
    """The options of `ORPOTrainer`."""


class ORPOTrainer(PairedTrainer):
    """SFT with a penalty on the odds of the rejected answer."""

    config_class = ORPOConfig
    objective = objectives.orpo
    needs_reference = False


@dataclass
class SimPOConfig(PairedConfig):
    """The options of `SimPOTrainer`."""

    beta: float = option(2.0, "The scale of the rewards.", POSITIVE)
    gamma: float = option(0.5, "The margin by which the chosen answer should win.", NOT_NEGATIVE)
    label_smoothing: float = option(0.0, FLIPPED, BELOW_HALF)


class SimPOTrainer(PairedTrainer):
    """A margin on the mean log-probability per token."""

    config_class = SimPOConfig
    objective = objectives.simpo
    needs_reference = False


@dataclass
class CPOConfig(PairedConfig):
    """The options of `CPOTrainer`."""

    nll_weight: float = option(1.0, "The weight of the chosen answers' NLL.", NOT_NEGATIVE)
    loss: str = option("sigmoid", "sigmoid or hinge.", one_of("sigmoid", "hinge"))
    label_smoothing: float = option(0.0, FLIPPED, BELOW_HALF)

    def validate(self) -> None:
        super().validate()
        self.require("label_smoothing", self.loss == "sigmoid" or not self.label_smoothing, "0 for the hinge")


class _SummedPairLoss(PairLoss):
    def reward(self, answers: Answers) -> Tensor:
        return self.args.beta * answers.logp


class CPOTrainer(PairedTrainer):
    """A margin on the summed log-probability, plus SFT."""

    config_class = CPOConfig
    objective = objectives.cpo
    loss_class = _SummedPairLoss
    needs_reference = False


@dataclass
class CPOSimPOConfig(PairedConfig):
    """The options of `CPOSimPOTrainer`."""

    beta: float = option(2.0, "The scale of the rewards.", POSITIVE)
    gamma: float = option(0.5, "The margin by which the chosen answer should win.", NOT_NEGATIVE)
    nll_weight: float = option(1.0, "The weight of the chosen answers' NLL.", NOT_NEGATIVE)


class CPOSimPOTrainer(PairedTrainer):
    """SimPO plus SFT."""

    config_class = CPOSimPOConfig
    objective = objectives.cpo_simpo
    needs_reference = False


@dataclass
class AlphaPOConfig(PairedConfig):
    """The options of `AlphaPOTrainer`."""

    beta: float = option(2.0, "The scale of the rewards.", POSITIVE)
    gamma: float = option(0.5, "The margin by which the chosen answer should win.", NOT_NEGATIVE)
    alpha: float = option(0.25, "The shape of the reward. 0 is SimPO.", (math.isfinite, "finite"))


class AlphaPOTrainer(PairedTrainer):
    """SimPO with a reshaped reward."""

    config_class = AlphaPOConfig
    objective = objectives.alphapo
    needs_reference = False


@dataclass
class SPOConfig(PairedConfig):
    """The options of `SPOTrainer`."""

    beta: float = option(2.0, "The scale of the rewards.", POSITIVE)
    gamma: float = option(0.0, "The margin by which the chosen answer should win.", NOT_NEGATIVE)
    reference_free: bool = option(True, "If false, the margin is taken against a reference, as in DPO.")


class SPOTrainer(PairedTrainer):
    """A loss whose minimum is at a finite margin."""

    config_class = SPOConfig
    objective = objectives.spo

    @property
    def needs_reference(self) -> bool:  # type: ignore[override]
        return not self.args.reference_free
