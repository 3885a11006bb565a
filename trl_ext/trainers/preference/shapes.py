"""Methods that change the shape of DPO's loss."""

from dataclasses import dataclass

from trl_ext import objectives
from trl_ext.objectives.preference import DIVERGENCES, GPO_LOSSES
from trl_ext.options import BELOW_ONE, POSITIVE, one_of, option
from trl_ext.trainers.paired import PairedConfig, PairedTrainer


@dataclass
class IPOConfig(PairedConfig):
    """The options of `IPOTrainer`."""

    length_normalize: bool = option(True, "Use log-ratios per token, as TRL does.")


class IPOTrainer(PairedTrainer):
    """Pulls the margin to a target instead of growing it without end."""

    config_class = IPOConfig
    objective = objectives.ipo


@dataclass
class HingeConfig(PairedConfig):
    """The options of `HingeTrainer`."""


class HingeTrainer(PairedTrainer):
    """Stops at a margin of 1, as in SLiC."""

    config_class = HingeConfig
    objective = objectives.hinge


@dataclass
class GPOConfig(PairedConfig):
    """The options of `GPOTrainer`."""

    loss: str = option("exponential", f"One of {', '.join(GPO_LOSSES)}.", one_of(*GPO_LOSSES))


class GPOTrainer(PairedTrainer):
    """A choice of convex losses on the margin."""

    config_class = GPOConfig
    objective = objectives.gpo


@dataclass
class DiscoPOPConfig(PairedConfig):
    """The options of `DiscoPOPTrainer`."""

    tau: float = option(0.05, "The width of the blend.", POSITIVE)


class DiscoPOPTrainer(PairedTrainer):
    """Blends the logistic and the exponential loss."""

    config_class = DiscoPOPConfig
    objective = objectives.discopop


@dataclass
class FDPOConfig(PairedConfig):
    """The options of `FDPOTrainer`."""

    divergence: str = option("reverse_kl", f"One of {', '.join(DIVERGENCES)}.", one_of(*DIVERGENCES))
    alpha: float = option(0.5, "The order of the alpha divergence.", BELOW_ONE)


class FDPOTrainer(PairedTrainer):
    """DPO under another divergence from the reference."""

    config_class = FDPOConfig
    objective = objectives.f_dpo


@dataclass
class ChiPOConfig(PairedConfig):
    """The options of `ChiPOTrainer`."""

    clip: float | None = option(None, "A bound on the size of the logit.", POSITIVE)


class ChiPOTrainer(PairedTrainer):
    """Adds a chi-squared penalty against over-optimisation."""

    config_class = ChiPOConfig
    objective = objectives.chi_po


@dataclass
class HDPOConfig(PairedConfig):
    """The options of `HDPOTrainer`."""

    alpha: float = option(0.9, "Below 1 sharpens the policy, and above 1 flattens it.", POSITIVE)


class HDPOTrainer(PairedTrainer):
    """Controls the policy's entropy."""

    config_class = HDPOConfig
    objective = objectives.h_dpo
