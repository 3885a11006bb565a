"""The losses that `DPOConfig.loss_type` names, and their weighted sum."""

from dataclasses import dataclass

import torch
from torch import Tensor

from trl_ext import objectives
from trl_ext.objectives import Pairs
from trl_ext.objectives.preference import DIVERGENCES, on_policy_weight
from trl_ext.step.batch import Batch
from trl_ext.trainers.learner.needs import Needs
from trl_ext.trainers.learner.policy import Policy
from trl_ext.trainers.losses.objective import Objective, takes
from trl_ext.trainers.losses.pairs import PairFunction, PairLoss


@dataclass(frozen=True)
class PairObjective:
    function: Objective
    reference: bool = True
    is_coupled: bool = False  # it compares the pairs of a step
    takes_divergence: bool = False  # it reads the rewards' margin, so `f_divergence_type` applies
    needs_own_trainer: bool = False  # for random draws, running statistics or columns


_OBJECTIVES = (
    PairObjective(objectives.alpha_dpo, needs_own_trainer=True),
    PairObjective(objectives.alphapo, reference=False),
    PairObjective(objectives.aot, is_coupled=True),
    PairObjective(objectives.aot_unpaired, is_coupled=True),
    PairObjective(objectives.apo_down),
    PairObjective(objectives.apo_zero),
    PairObjective(objectives.bco_pair),
    PairObjective(objectives.beta_dpo, needs_own_trainer=True),
    PairObjective(objectives.bpo),
    PairObjective(objectives.c2_dpo),
    PairObjective(objectives.cal_dpo),
    PairObjective(objectives.cdpo),
    PairObjective(objectives.chi_po),
    PairObjective(objectives.cpo, reference=False),
    PairObjective(objectives.cpo_simpo, reference=False),
    PairObjective(objectives.discopop, takes_divergence=True),
    PairObjective(objectives.dpo, takes_divergence=True),
    PairObjective(objectives.dpo_nll),
    PairObjective(objectives.dpo_shift),
    PairObjective(objectives.dpop),
    PairObjective(objectives.dr_dpo, is_coupled=True),
    PairObjective(objectives.exo, takes_divergence=True),
    PairObjective(objectives.f_dpo),
    PairObjective(objectives.focalpo),
    PairObjective(objectives.fpo, needs_own_trainer=True),
    PairObjective(objectives.gpo),
    PairObjective(objectives.h_dpo),
    PairObjective(objectives.hinge, takes_divergence=True),
    PairObjective(objectives.ipo, takes_divergence=True),
    PairObjective(objectives.minor_dpo),
    PairObjective(objectives.nca),
    PairObjective(objectives.odpo, needs_own_trainer=True),
    PairObjective(objectives.orpo, reference=False),
    PairObjective(objectives.r_dpo),
    PairObjective(objectives.robust_dpo, takes_divergence=True),
    PairObjective(objectives.sampo, needs_own_trainer=True),
    PairObjective(objectives.sft, takes_divergence=True),  # as in TRL, its rewards are against the reference
    PairObjective(objectives.sigmoid_norm, takes_divergence=True),
    PairObjective(objectives.simpo, reference=False),
    PairObjective(objectives.spo, reference=False),
    PairObjective(objectives.sppo),
    PairObjective(objectives.udpo, takes_divergence=True),
    PairObjective(objectives.wpo),
)
TRL_NAMES = {"sigmoid": "dpo", "robust": "robust_dpo", "exo_pair": "exo", "nca_pair": "nca", "sppo_hard": "sppo"}
LOSS_TYPES = {objective.function.__name__: objective for objective in _OBJECTIVES}
LOSS_TYPES |= {theirs: LOSS_TYPES[ours] for theirs, ours in TRL_NAMES.items()}
TRL_DIVERGENCES = {
    "reverse_kl": "reverse_kl",
    "forward_kl": "forward_kl",
    "js_divergence": "js",
    "alpha_divergence": "alpha",
}


class DPOLoss(PairLoss):
    """`pair_loss` is the trainer's, which gives `weighted_sum` unless a subclass has overridden it."""

    def __init__(self, policy: Policy, pair_loss: PairFunction) -> None:
        args = policy.run.args
        chosen = [LOSS_TYPES[name] for name in args.loss_type]
        weights_whole_nll = args.use_weighting and "sft" in args.loss_type
        is_coupled = weights_whole_nll or any(objective.is_coupled for objective in chosen)
        needs = Needs("step" if is_coupled else "example", any(objective.reference for objective in chosen))
        super().__init__(policy, needs, pair_loss)

    def pairs_of(self, batch: Batch) -> Pairs:
        pairs = super().pairs_of(batch)
        if self.args.ld_alpha is None:
            return pairs
        positions = torch.arange(pairs.chosen.mask.shape[1], device=pairs.chosen.mask.device)
        in_both = positions < torch.minimum(pairs.chosen.length, pairs.rejected.length)[:, None]
        return pairs.with_both(token_weights=torch.where(in_both, 1.0, self.args.ld_alpha))

    def weighted_sum(self, pairs: Pairs) -> Tensor:
        args = self.args
        divergence = DIVERGENCES[TRL_DIVERGENCES[args.f_divergence_type]]
        shaped = pairs.with_both(divergence=lambda log_ratio: divergence(log_ratio, 1 - args.f_alpha_divergence_coef))
        weights = args.loss_weights or [1.0] * len(args.loss_type)
        losses = torch.stack(
            [weight * self._one_loss(name, shaped) for name, weight in zip(args.loss_type, weights, strict=True)]
        )
        return losses.sum(0) * on_policy_weight(pairs) if args.use_weighting else losses.sum(0)

    def _one_loss(self, name: str, pairs: Pairs) -> Tensor:
        loss, args = LOSS_TYPES[name].function, self.args
        options = {"beta": args.beta, "tau": args.discopop_tau}
        if args.label_smoothing or name in TRL_NAMES:  # under our names, a loss keeps its own default
            options["label_smoothing"] = args.label_smoothing
        losses = loss(pairs, **{key: value for key, value in options.items() if takes(loss, key)})
        # TRL weights the step's whole NLL by each pair's weight.
        return losses.mean().expand_as(losses) if name == "sft" and args.use_weighting else losses
