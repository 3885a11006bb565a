"""Direct preference optimisation."""

from dataclasses import dataclass

from torch import Tensor

from trl_ext.objectives import Pairs, dpo
from trl_ext.options import option, refused
from trl_ext.trainers.paired import PairedConfig, PairedTrainer

__all__ = ["DPOConfig", "DPOTrainer"]


@dataclass
class DPOConfig(PairedConfig):
    """The options of `DPOTrainer`, named as in TRL."""

    loss_type: list[str] = option(["sigmoid"], "The loss. Only sigmoid is supported.")
    label_smoothing: float = option(0.0, "The share of preferences taken to be flipped, below 0.5.")
    loss_weights: list[float] | None = refused(None)
    ld_alpha: float | None = refused(None)
    f_divergence_type: str = refused("reverse_kl")
    f_alpha_divergence_coef: float = refused(0.5)
    use_weighting: bool = refused(False)
    discopop_tau: float = refused(0.05)

    def validate(self) -> None:
        super().validate()
        if isinstance(self.loss_type, str):
            self.loss_type = [self.loss_type]
        self.require("loss_type", self.loss_type == ["sigmoid"], "sigmoid")
        self.require("label_smoothing", 0 <= self.label_smoothing < 0.5, "at least 0 and below 0.5")


class DPOTrainer(PairedTrainer):
    """Trains on pairs of a chosen and a rejected answer, computing each prompt once."""

    config_class = DPOConfig

    def pair_loss(self, pairs: Pairs) -> Tensor:
        return dpo(pairs, self.args.beta, self.args.label_smoothing)
