"""Methods for preferences that are noisy or off-policy."""

from dataclasses import dataclass

from trl_ext import objectives
from trl_ext.options import BELOW_HALF, NOT_NEGATIVE, POSITIVE, option
from trl_ext.trainers.paired import FLIPPED, PairedConfig, PairedTrainer


@dataclass
class CDPOConfig(PairedConfig):
    """The options of `CDPOTrainer`."""

    label_smoothing: float = option(0.1, FLIPPED, BELOW_HALF)


class CDPOTrainer(PairedTrainer):
    """Conservative DPO, for labels that are sometimes wrong."""

    config_class = CDPOConfig
    objective = objectives.cdpo


@dataclass
class RobustDPOConfig(PairedConfig):
    """The options of `RobustDPOTrainer`."""

    label_smoothing: float = option(0.1, FLIPPED, BELOW_HALF)


class RobustDPOTrainer(PairedTrainer):
    """An unbiased DPO loss under a known rate of flipped labels."""

    config_class = RobustDPOConfig
    objective = objectives.robust_dpo


@dataclass
class EXOConfig(PairedConfig):
    """The options of `EXOTrainer`."""

    label_smoothing: float = option(1e-3, FLIPPED, (lambda value: 0 < value < 0.5, "between 0 and 0.5"))


class EXOTrainer(PairedTrainer):
    """Matches the preference distribution in reverse KL."""

    config_class = EXOConfig
    objective = objectives.exo


@dataclass
class FocalPOConfig(PairedConfig):
    """The options of `FocalPOTrainer`."""

    gamma: float = option(0.05, "How strongly wrongly ranked pairs are discounted.", NOT_NEGATIVE)
    detach_weight: bool = option(False, "Pass no gradient through the discount.")


class FocalPOTrainer(PairedTrainer):
    """Gives less weight to pairs that the model ranks wrongly."""

    config_class = FocalPOConfig
    objective = objectives.focalpo


@dataclass
class WPOConfig(PairedConfig):
    """The options of `WPOTrainer`."""

    max_weight: float | None = option(1.0, "The largest weight of a pair.", POSITIVE)
    label_smoothing: float = option(0.0, FLIPPED, BELOW_HALF)


class WPOTrainer(PairedTrainer):
    """Weights pairs by how likely the policy is to write them."""

    config_class = WPOConfig
    objective = objectives.wpo
