"""Methods that care where each answer goes, and not only about the margin."""

from dataclasses import dataclass

from torch import Tensor

from trl_ext import objectives
from trl_ext.objectives import Pairs
from trl_ext.options import NOT_NEGATIVE, POSITIVE, one_of, option
from trl_ext.step.batch import Batch
from trl_ext.trainers.paired import PairedConfig, PairedTrainer


@dataclass
class NCAConfig(PairedConfig):
    """The options of `NCATrainer`."""


class NCATrainer(PairedTrainer):
    """Learns each answer's own reward, and not only the margin."""

    config_class = NCAConfig
    objective = objectives.nca


@dataclass
class APOConfig(PairedConfig):
    """The options of `APOTrainer`."""

    mode: str = option("zero", "zero raises the chosen answer; down lowers both.", one_of("zero", "down"))


class APOTrainer(PairedTrainer):
    """Says in which direction each answer should move."""

    config_class = APOConfig

    def pair_loss(self, pairs: Pairs, batch: Batch) -> Tensor:
        return self.loss.call(objectives.apo_zero if self.args.mode == "zero" else objectives.apo_down, pairs)


@dataclass
class DPOPConfig(PairedConfig):
    """The options of `DPOPTrainer`."""

    penalty_weight: float = option(50.0, "The weight of that penalty.", NOT_NEGATIVE)


class DPOPTrainer(PairedTrainer):
    """Penalises any fall of the chosen answer below the reference."""

    config_class = DPOPConfig
    objective = objectives.dpop


@dataclass
class DPNLLConfig(PairedConfig):
    """The options of `DPNLLTrainer`."""

    nll_weight: float = option(1.0, "The weight of the chosen answers' NLL.", NOT_NEGATIVE)
    nll_reduction: str = option(
        "sequence", "Average the NLL per sequence, or per token of the step.", one_of("sequence", "token")
    )


class DPNLLTrainer(PairedTrainer):
    """DPO plus the chosen answer's NLL."""

    config_class = DPNLLConfig
    objective = objectives.dpo_nll


@dataclass
class CalDPOConfig(PairedConfig):
    """The options of `CalDPOTrainer`."""

    cal_weight: float = option(0.5, "The weight of the calibration.", NOT_NEGATIVE)


class CalDPOTrainer(PairedTrainer):
    """Calibrates both rewards to fixed targets."""

    config_class = CalDPOConfig
    objective = objectives.cal_dpo


@dataclass
class DPOShiftConfig(PairedConfig):
    """The options of `DPOShiftTrainer`."""

    shift: float = option(0.95, "The factor on the rejected log-ratio.", POSITIVE)


class DPOShiftTrainer(PairedTrainer):
    """Discounts the rejected answer, so that the chosen one falls less."""

    config_class = DPOShiftConfig
    objective = objectives.dpo_shift


@dataclass
class MinorDPOConfig(PairedConfig):
    """The options of `MinorDPOTrainer`."""


class MinorDPOTrainer(PairedTrainer):
    """Stops lowering a rejected answer once it is below the reference."""

    config_class = MinorDPOConfig
    objective = objectives.minor_dpo


@dataclass
class C2DPOConfig(PairedConfig):
    """The options of `C2DPOTrainer`."""

    penalty_weight: float = option(2e-4, "The weight of that constraint.", NOT_NEGATIVE)


class C2DPOTrainer(PairedTrainer):
    """Keeps the two answers' total probability in place."""

    config_class = C2DPOConfig
    objective = objectives.c2_dpo


@dataclass
class BPOConfig(PairedConfig):
    """The options of `BPOTrainer`."""

    alpha: float = option(0.3, "The factor on the rejected log-ratio.", POSITIVE)


class BPOTrainer(PairedTrainer):
    """Works on whichever answer lags."""

    config_class = BPOConfig
    objective = objectives.bpo
