"""Policy gradients: from a round's rewards to advantages, and from those to a loss."""

from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from trl_ext.engine import Request, Scores
from trl_ext.errors import InputError, logger
from trl_ext.objectives import corrections, policy
from trl_ext.objectives.advantages import ESTIMATORS, Outcomes, is_per_answer, spread
from trl_ext.objectives.samples import Samples, row_mean, row_weights
from trl_ext.options import Default
from trl_ext.step.batch import Batch, Step
from trl_ext.step.runner import Coupling
from trl_ext.trainers.online.groups import Group
from trl_ext.trainers.online.loop import OnlineTrainer
from trl_ext.trainers.online.policy_config import WITHOUT_GROUPS, PolicyConfig
from trl_ext.trainers.online.rollouts import RolloutRequest
from trl_ext.trainers.referenced import ReferenceTrainer

COUPLED = (policy.clip_cov, policy.kl_cov)
PULL_WITHOUT_ADVANTAGE = (policy.dro, policy.kl_cov)
MOST_DISCARDED = 0.8
LOSS_OPTIONS = "the parameters of the loss"


class PolicyTrainer(OnlineTrainer, ReferenceTrainer):
    """A step's normaliser is folded into a weight for each token, so rows can be left out without changing it."""

    config_class: ClassVar[type[PolicyConfig]]
    has_critic: ClassVar[bool] = False

    def setup(self) -> None:
        if (self.args.estimator == "gae") != self.has_critic:
            raise InputError("`advantage_estimator` is gae exactly when there is a critic, as in `PPOTrainer`.")
        if self.args.estimator == "remax" and self._rollout_func:
            raise InputError("remax needs a greedy completion, which `rollout_func` cannot be asked for.")
        super().setup()
        self.kl_coef: float = self.args.beta
        self._has_warned = False

    @property
    def uses_reference(self) -> bool:
        return self.args.beta > 0

    @property
    def compares_prompts(self) -> bool:
        return self.args.estimator in WITHOUT_GROUPS

    @property
    def needs_generators_logps(self) -> bool:
        return self.args.corrects_rollouts or bool(self.args.rollout_rejection)

    def request(self) -> Request:
        return Request(temperature=self.args.temperature, entropy_gradient=self.args.entropy_coef > 0)

    def loss_coupling(self) -> Coupling:
        args = self.args
        is_coupled = args.loss in COUPLED or args.top_entropy_quantile < 1 or args.vllm_importance_sampling_normalize
        return "step" if is_coupled else "sequence"

    def describe_objective(self) -> dict[str, Any]:
        return super().describe_objective() | {LOSS_OPTIONS: self.args.loss_options()}

    def adapt_to(self, state: dict[str, Any]) -> None:
        """The first release took a bound that was left out from the config's class. Its runs go on as they began."""
        super().adapt_to(state)
        then = state["objective"]
        for name in () if LOSS_OPTIONS in then else ("epsilon", "epsilon_high"):
            value = getattr(self.args, name)
            if isinstance(value, Default | None) and then.get(name, value) != value:
                logger.warning(f"The run goes on with its `{name}` of {then[name]}, where a new one would not.")
                setattr(self.args, name, then[name])

    # A round

    def make_round(self, groups: list[Group], batch_size: int) -> Step:
        step, args = super().make_round(groups, batch_size), self.args
        if not groups:
            return step
        episodes, values = [episode for group in groups for episode in group.episodes], step.per_token
        is_left_out = [args.mask_truncated_completions and episode.stop_reason == "length" for episode in episodes]
        values["mask"] = self._at_each_token(~np.array(is_left_out), step)
        has_logps = [len(episode.logps) for episode in episodes] == step.lengths
        if self.needs_generators_logps and not has_logps:
            raise InputError("Correcting for the generator needs its log-probability of each token, in `logprobs`.")
        if self.needs_generators_logps or (args.use_vllm and has_logps):
            values["rollout_logps"] = self._tensor(
                np.concatenate([episode.logps for episode in episodes], dtype=np.float32)
            )
        old = self.score_round(step, batch_size) if self._needs_old_pass else None
        if old is not None:
            values["old_logps"] = old.logps
        values |= self._estimate(groups, step, old)
        if args.rollout_rejection:
            assert old is not None
            batch = step.batch(old)
            samples, bounds = self._samples(batch), (args.rollout_rejection_low, args.rollout_rejection_high)
            kept = batch.layout.flat(corrections.rollout_rejection(samples, args.rollout_rejection, *bounds))
            self._note_discarded("sampling/frac_rejected", ~kept[values["mask"]])
            values["mask"] = kept
        return step

    def score_round(self, step: Step, batch_size: int) -> Scores:
        return self.runner.score(step, batch_size, stats=self.args.estimator == "optimal_token_baseline")

    def shaped_rewards(self, groups: list[Group], lengths: list[int]) -> np.ndarray:
        args, rewards = self.args, np.concatenate([group.rewards for group in groups])
        if args.reward_clip_range:
            rewards = rewards.clip(*args.reward_clip_range)
        if buffer := args.overlong_buffer:
            rewards = rewards - args.overlong_penalty * (
                (np.array(lengths) - args.max_completion_length) / buffer + 1
            ).clip(0, 1)
        return rewards

    def note_kl(self, per_token: Tensor, step: Step) -> None:
        self.means.add({"kl": per_token})

    @property
    def _needs_old_pass(self) -> bool:
        """Otherwise the one update's own log-probabilities are the old ones."""
        args = self.args
        is_read = args.estimator in ("gae", "optimal_token_baseline") or args.rollout_rejection
        return bool(
            is_read or (args.kl_in_reward and args.beta) or (args.steps_per_round > 1 and not self.is_evaluating)
        )

    def _estimate(self, groups: list[Group], step: Step, old: Scores | None) -> dict[str, Tensor]:
        """On the CPU and in float64. A completion with no reward stays out of every baseline, and gets 0."""
        args, rewards = self.args, torch.from_numpy(self.shaped_rewards(groups, step.lengths))
        layout, per_answer = step.layout(rewards.device), is_per_answer(args.estimator, args.advantage_options())

        def rows(values: Tensor) -> Tensor:
            if per_answer:  # one column serves, which spares the host all work on tokens
                return torch.from_numpy(np.add.reduceat(values.cpu().numpy(), layout.starts, dtype=float))[:, None]
            return layout.rows(values.cpu().double())

        mask = torch.ones(len(rewards), 1).bool() if per_answer else rows(torch.ones(step.num_scored)).bool()
        token_rewards = torch.zeros(mask.shape).double()
        token_rewards[torch.arange(len(mask)), mask.sum(1) - 1] = rewards
        fields = {
            "mask": mask,
            "group": torch.from_numpy(np.repeat(range(len(groups)), [len(group.episodes) for group in groups])),
            "reward_components": torch.from_numpy(np.concatenate([group.scores for group in groups])),
        }
        if old is not None and not per_answer:
            columns = {"values": old.values, "old_logps": old.logps, "sum_sq_probs": old.log_sum_sq.exp()}
            fields |= {name: rows(column) for name, column in columns.items()}
        if old is not None and args.kl_in_reward and args.beta:
            penalty = policy.kl(old.logps, step.per_token["reference"], args.kl_estimator or "k1")
            token_rewards -= self.kl_coef * rows(penalty)
            self.note_kl(penalty, step)
        if args.estimator == "remax":
            fields["greedy_rewards"] = self._greedy_rewards(groups)[fields["group"]]
        scored = ~(rewards + fields.get("greedy_rewards", 0)).isnan()
        advantages = torch.zeros_like(token_rewards)
        returns = fields.get("values", advantages).clone()
        if scored.any():
            outcomes = Outcomes(token_rewards[scored], **{name: field[scored] for name, field in fields.items()})
            weights = {"weights": self.rollouts.weights.tolist()} if args.estimator == "gdpo" else {}
            estimate = ESTIMATORS[args.estimator](outcomes, **args.advantage_options(), **weights)
            advantages[scored] = estimate.advantages
            returns[scored] = returns[scored] if estimate.returns is None else estimate.returns
            if args.normalize_advantages:
                means = row_mean(estimate.advantages, outcomes.mask)
                advantages[scored] = (estimate.advantages - means.mean()) / (spread(means) + 1e-4)
        if per_answer:
            return {"advantages": self._at_each_token(advantages[:, 0].float(), step)}
        results = {"advantages": advantages} | (
            {"returns": returns, "old_values": fields["values"]} if self.has_critic else {}
        )
        return {name: self._tensor(layout.flat(values).float()) for name, values in results.items()}

    def _greedy_rewards(self, groups: list[Group]) -> Tensor:
        greedy = self.roll_out(
            RolloutRequest([group.example for group in groups], 1, 0, replace(self.sampling, temperature=0))
        )
        lengths = [group.episodes[0].sequence.num_scored for group in greedy]
        return torch.from_numpy(self.shaped_rewards(greedy, lengths))

    # A step

    def finish_step(self, step: Step) -> Step:
        if not step.examples:
            return step
        args, values = self.args, step.per_token
        matters = values["mask"] if self._pulls_without_advantage else values["mask"] & (values["advantages"] != 0)
        lengths, mattering = step.layout(matters.device).rows(torch.stack([values["mask"], matters], 1)).sum(1).cpu().T
        weights = row_weights(lengths, args.aggregation, args.max_completion_length)
        values["weights"] = self._at_each_token(weights.float(), step) * values["mask"]
        is_needed = (mattering > 0) | bool(self.router_weight) | self.is_evaluating
        if not self.is_evaluating:
            self.means.add({"frac_skipped": ~is_needed})
        return step.part(is_needed.nonzero()[:, 0].tolist())

    @property
    def _pulls_without_advantage(self) -> bool:
        args = self.args
        has_other_terms = self.has_critic or args.entropy_coef or (args.beta and not args.kl_in_reward)
        return bool(has_other_terms or args.loss in PULL_WITHOUT_ADVANTAGE or self.loss_coupling() == "step")

    def normaliser(self, step: Step) -> float:
        return 1

    def batch_loss(self, batch: Batch) -> Tensor:
        args, samples = self.args, self._samples(batch)
        draws = {"generator": self.generator()} if args.loss is policy.clip_cov else {}
        return policy.policy_loss(
            args.loss(samples, **args.loss_options(), **draws),
            samples,
            batch.rows(batch.per_token["weights"]),
            off_policy_threshold=args.off_policy_mask_threshold,
            top_entropy_quantile=args.top_entropy_quantile,
            rollout_weights=self._rollout_weights(samples, args.vllm_importance_sampling_normalize),
            kl_coef=0.0 if args.kl_in_reward else self.kl_coef,
            kl_estimator=args.kl_estimator or "k3",
            kl_ratio_weighted=args.use_bias_correction_kl,
            entropy_coef=args.entropy_coef,
            num_tokens=batch.step.per_token["mask"].sum() if args.entropy_coef else None,
        )

    def batch_metrics(self, batch: Batch) -> dict[str, Tensor]:
        args, samples, options = self.args, self._samples(batch), self.args.loss_options()
        mask, metrics = samples.mask, {"entropy": batch.scores.entropies[batch.per_token["mask"]]}
        if samples.ref_logps is not None and not args.kl_in_reward:
            penalty = policy.kl(samples.logps, samples.ref_logps, args.kl_estimator or "k3")
            metrics["kl"] = (penalty * samples.log_ratio.exp() if args.use_bias_correction_kl else penalty)[mask]
        if args.loss in (policy.ppo_clip, policy.gspo, policy.cispo):
            low = (samples.ratio < 1 - (options["clip_low"] or 1)) & (samples.advantages < 0)
            high = (samples.ratio > 1 + options["clip_high"]) & (samples.advantages > 0)
            regions = {"low_mean": low, "high_mean": high, "region_mean": low | high}
            counted = mask & (mask.cumsum(1) == 1) if samples.per_sequence else mask
            metrics |= {f"clip_ratio/{name}": region[counted] for name, region in regions.items()}
        if samples.rollout_logps is not None and mask.any():
            gaps = (samples.old_logps - samples.rollout_logps).abs()[mask]
            metrics |= {
                "sampling/sampling_logp_difference/mean": gaps,
                "sampling/sampling_logp_difference/max": gaps.max(),
            }
        if (weights := self._rollout_weights(samples, normalize=False)) is not None:
            metrics["sampling/importance_sampling_ratio/mean"] = weights[mask]
            self._note_discarded("sampling/frac_discarded", weights[mask] < 0.01)
        return metrics

    def _samples(self, batch: Batch) -> Samples:
        logps, values = batch.scores.logps, {name: batch.rows(values) for name, values in batch.per_token.items()}
        return Samples(
            batch.rows(logps),
            values["mask"],
            values["advantages"],
            values["old_logps"] if "old_logps" in values else batch.rows(logps.detach()),
            values.get("reference"),
            values.get("rollout_logps"),
            batch.rows(batch.scores.entropies),
            per_sequence=self.args.importance_sampling_level == "sequence" or self.args.loss is policy.gspo,
        )

    def _rollout_weights(self, samples: Samples, normalize: bool) -> Tensor | None:
        args = self.args
        if not args.corrects_rollouts or samples.rollout_logps is None:
            return None
        level, mode = args.vllm_importance_sampling_mode.split("_")
        bounds = args.vllm_importance_sampling_clip_min, args.vllm_importance_sampling_clip_max
        return corrections.rollout_weights(samples, level, mode, *bounds, normalize)

    def _note_discarded(self, name: str, is_discarded: Tensor) -> None:
        self.means.add({name: is_discarded})
        if is_discarded.float().mean() > MOST_DISCARDED and not self._has_warned:
            self._has_warned = True
            logger.warning(
                f"The generator's probabilities are so far from ours that most tokens lose their weight (`{name}`). "
                "Check that it has this model's weights and dtype, or correct each token instead of each sequence."
            )

    def _tensor(self, values: Any) -> Tensor:
        return torch.as_tensor(values).to(self.args.device)

    def _at_each_token(self, values: Any, step: Step) -> Tensor:
        """From a value for each sequence."""
        values = self._tensor(values)
        return step.layout(values.device).repeat(values)
