"""Methods whose loss compares the pairs of a step."""

from dataclasses import dataclass

from torch import Tensor

from trl_ext import objectives
from trl_ext.objectives import Pairs
from trl_ext.options import BELOW_HALF, BELOW_ONE, NOT_NEGATIVE, POSITIVE, option
from trl_ext.step.batch import Batch
from trl_ext.trainers.paired import FLIPPED, PairedConfig, PairedTrainer


@dataclass
class RunningConfig(PairedConfig):
    momentum: float = option(0.9, "How slowly the running statistics move.", BELOW_ONE)

    def validate(self) -> None:
        super().validate()
        self.require(
            "per_device_train_batch_size", self.rows_per_step > 1, "enough for two pairs a step, to have a spread"
        )


@dataclass
class AOTConfig(PairedConfig):
    """The options of `AOTTrainer`."""

    paired: bool = option(True, "Sort the margins of pairs. If false, sort each side alone.")
    label_smoothing: float = option(0.0, FLIPPED, BELOW_HALF)


class AOTTrainer(PairedTrainer):
    """Compares the distributions of rewards, by sorting a step."""

    config_class = AOTConfig
    coupling = "step"

    def pair_loss(self, pairs: Pairs, batch: Batch) -> Tensor:
        return self.loss.call(objectives.aot if self.args.paired else objectives.aot_unpaired, pairs)


@dataclass
class DrDPOConfig(PairedConfig):
    """The options of `DrDPOTrainer`."""

    beta_prime: float = option(1.0, "Lower discounts outliers more.", POSITIVE)


class DrDPOTrainer(PairedTrainer):
    """Gives less weight to a step's outliers."""

    config_class = DrDPOConfig
    objective = objectives.dr_dpo
    coupling = "step"


@dataclass
class BetaDPOConfig(RunningConfig):
    """The options of `BetaDPOTrainer`."""

    alpha: float = option(0.6, "How strongly beta follows the margins.", NOT_NEGATIVE)
    filter_ratio: float = option(0.2, "The share of pairs left out of each step.", BELOW_ONE)


class BetaDPOTrainer(PairedTrainer):
    """Sets beta for each step, and leaves out outliers."""

    config_class = BetaDPOConfig
    coupling = "step"

    def pair_loss(self, pairs: Pairs, batch: Batch) -> Tensor:
        return self.loss.call(objectives.beta_dpo, pairs, generator=self.lifecycle.random_generator())


@dataclass
class AlphaDPOConfig(RunningConfig):
    """The options of `AlphaDPOTrainer`."""

    beta: float = option(2.0, "The scale of the rewards.", POSITIVE)
    gamma: float = option(0.5, "The margin by which the chosen answer should win.", NOT_NEGATIVE)
    alpha: float = option(0.05, "The weight of the adaptive margin.", NOT_NEGATIVE)


class AlphaDPOTrainer(PairedTrainer):
    """SimPO with a margin that adapts to each pair."""

    config_class = AlphaDPOConfig
    objective = objectives.alpha_dpo
    coupling = "step"
