"""Direct preference optimisation, with TRL's choice and mixing of losses."""

import inspect
from dataclasses import dataclass

import torch
from torch import Tensor

from trl_ext import objectives
from trl_ext.errors import InputError
from trl_ext.objectives import Pairs
from trl_ext.objectives.preference import DIVERGENCES, on_policy_weight
from trl_ext.options import BELOW_HALF, POSITIVE, SHARE, one_of, option
from trl_ext.step.batch import Batch
from trl_ext.step.runner import Coupling
from trl_ext.trainers.objective import Objective
from trl_ext.trainers.paired import FLIPPED, PairedConfig, PairedTrainer

__all__ = ["DPOConfig", "DPOTrainer"]

TRL_NAMES = {
    "sigmoid": "dpo",
    "robust": "robust_dpo",
    "exo_pair": "exo",
    "nca_pair": "nca",
    "sppo_hard": "sppo",
}
TRL_DIVERGENCES = {
    "reverse_kl": "reverse_kl",
    "forward_kl": "forward_kl",
    "js_divergence": "js",
    "alpha_divergence": "alpha",
}
# These need draws, running statistics or columns, which their own trainers give them.
OWN_TRAINER_ONLY = {"sampo", "beta_dpo", "alpha_dpo", "odpo", "fpo"}
LOSSES: dict[str, Objective] = {
    name: function
    for name in objectives.__all__
    if inspect.isfunction(function := getattr(objectives, name)) and "pairs" in inspect.signature(function).parameters
}
LOSSES |= {theirs: LOSSES[ours] for theirs, ours in TRL_NAMES.items()}
SORTING = {objectives.aot, objectives.aot_unpaired}
COUPLED = {*SORTING, objectives.dr_dpo}
ON_THE_MARGIN = {"sigmoid", "sigmoid_norm", "hinge", "ipo", "exo_pair", "robust", "discopop", "sft", "udpo"}


def _takes(loss: Objective, parameter: str) -> bool:
    return parameter in inspect.signature(loss).parameters


@dataclass
class DPOConfig(PairedConfig):
    """The options of `DPOTrainer`, named as in TRL."""

    loss_type: list[str] = option(["sigmoid"], "TRL's names or those in `trl_ext.objectives`. Several are added up.")
    loss_weights: list[float] | None = option(None, "The weight of each `loss_type`.")
    label_smoothing: float = option(0.0, FLIPPED, BELOW_HALF)
    ld_alpha: float | None = option(
        None,
        "How much tokens past the shorter answer's length count (LD-DPO).",
        SHARE,
    )
    use_weighting: bool = option(False, "Weight pairs by how likely the policy is to write them (WPO).")
    f_divergence_type: str = option("reverse_kl", f"One of {', '.join(TRL_DIVERGENCES)}.", one_of(*TRL_DIVERGENCES))
    f_alpha_divergence_coef: float = option(0.5, "The order of alpha_divergence. 1 is reverse_kl.")
    discopop_tau: float = option(0.05, "The width of DiscoPOP's blend.", POSITIVE)

    def validate(self) -> None:
        super().validate()
        if isinstance(self.loss_type, str):
            self.loss_type = [self.loss_type]
        self.require("loss_type", bool(self.loss_type), "one loss or more")
        for name in self.loss_type:
            self.require_one_of("loss_type", tuple(LOSSES), name)
            if name in OWN_TRAINER_ONLY:
                raise InputError(f"`{name}` needs more than a `loss_type` can give it. Use `trl-ext {name}`.")
        losses, weights = {LOSSES[name] for name in self.loss_type}, self.loss_weights
        self.require("loss_weights", weights is None or len(weights) == len(self.loss_type), "one for each `loss_type`")
        self.require(
            "label_smoothing", self.label_smoothing > 0 or "exo_pair" not in self.loss_type, "above 0 for exo_pair"
        )
        for name, is_idle in {
            "label_smoothing": not any(_takes(loss, "label_smoothing") for loss in losses),
            "discopop_tau": objectives.discopop not in losses,
            "f_alpha_divergence_coef": self.f_divergence_type != "alpha_divergence",
            "f_divergence_type": not losses <= {LOSSES[name] for name in ON_THE_MARGIN},
            "use_weighting": bool(losses & COUPLED),
        }.items():
            self.refuse_idle(is_idle, name)


class DPOTrainer(PairedTrainer):
    """Trains on pairs of a chosen and a rejected answer, computing each prompt once."""

    config_class = DPOConfig

    @property
    def uses_reference(self) -> bool:
        # TRL's `sft` reports rewards against the reference, though its loss has none.
        return any(
            name == "sft" or LOSSES[name].__module__ != objectives.simpo.__module__ for name in self.args.loss_type
        )

    def loss_coupling(self) -> Coupling:
        names = self.args.loss_type
        is_coupled = any(LOSSES[name] in COUPLED for name in names) or (self.args.use_weighting and "sft" in names)
        return "step" if is_coupled else "example"

    def pairs_of(self, batch: Batch) -> Pairs:
        pairs = super().pairs_of(batch)
        if self.args.ld_alpha is None:
            return pairs
        positions = torch.arange(pairs.chosen.mask.shape[1], device=pairs.chosen.mask.device)
        in_both = positions < torch.minimum(pairs.chosen.length, pairs.rejected.length)[:, None]
        return pairs.with_both(token_weights=torch.where(in_both, 1.0, self.args.ld_alpha))

    def pair_loss(self, pairs: Pairs, batch: Batch) -> Tensor:
        args = self.args
        divergence = DIVERGENCES[TRL_DIVERGENCES[args.f_divergence_type]]
        shaped = pairs.with_both(divergence=lambda log_ratio: divergence(log_ratio, 1 - args.f_alpha_divergence_coef))
        weights = args.loss_weights or [1.0] * len(args.loss_type)
        losses = torch.stack(
            [weight * self._one_loss(name, shaped) for name, weight in zip(args.loss_type, weights, strict=True)]
        )
        return losses.sum(0) * on_policy_weight(pairs) if args.use_weighting else losses.sum(0)

    def _one_loss(self, name: str, pairs: Pairs) -> Tensor:
        loss, args = LOSSES[name], self.args
        options = {"beta": args.beta, "tau": args.discopop_tau}
        if args.label_smoothing or name in TRL_NAMES:  # under our names, a loss keeps its own default
            options["label_smoothing"] = args.label_smoothing
        losses = loss(pairs, **{key: value for key, value in options.items() if _takes(loss, key)})
        # TRL weights the step's whole NLL by each pair's weight.
        return losses.mean().expand_as(losses) if name == "sft" and args.use_weighting else losses
