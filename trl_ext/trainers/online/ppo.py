"""Proximal policy optimisation, with a critic."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object
from torch import Tensor

from trl_ext.errors import InputError
from trl_ext.generation.episodes import Episode
from trl_ext.options import NOT_NEGATIVE, POSITIVE, option, preset
from trl_ext.seeds import seed_from
from trl_ext.sequences import Example
from trl_ext.trainers.config import given_once
from trl_ext.trainers.learner.inputs import token_ids
from trl_ext.trainers.learner.policy import Policy
from trl_ext.trainers.learner.rollout import compact
from trl_ext.trainers.losses.critic import ActorCriticLoss
from trl_ext.trainers.online.advantages import Advantages
from trl_ext.trainers.online.groups import Group
from trl_ext.trainers.online.policy_config import PolicyConfig
from trl_ext.trainers.online.reports import rollout_metrics
from trl_ext.trainers.online.trainer import OnlineTrainer

__all__ = ["PPOConfig", "PPOTrainer"]

Tokens = Sequence[int] | Tensor


@dataclass
class PPOConfig(PolicyConfig):
    """The options of `PPOTrainer`."""

    value_model_name_or_path: str | None = option(None, "A separate critic. None puts a value head on the model.")
    critic_learning_rate: float | None = option(None, "The critic's peak learning rate, if another.", POSITIVE)
    vf_coef: float = option(0.1, "The weight of the critic's loss.", POSITIVE)
    cliprange_value: float | None = option(0.2, "How far a value may move in a round. None is no limit.", POSITIVE)
    whiten_rewards: bool = option(False, "Standardise the rewards of each round.")
    missing_eos_penalty: float = option(0.0, "Taken off the reward of a completion that was cut short.", NOT_NEGATIVE)
    kl_target: float | None = option(None, "Adapt `beta` toward this KL from the reference per completion.", POSITIVE)
    kl_horizon: int = option(10_000, "The completions over which `beta` adapts.", POSITIVE)
    early_stop_kl: float | None = option(
        None, "End a round once a token's KL from its start is 1.5 times this.", POSITIVE
    )
    advantage_estimator: str = preset(PolicyConfig, "advantage_estimator", "gae")
    loss_type: str = preset(PolicyConfig, "loss_type", "ppo_clip")
    num_generations: int = preset(PolicyConfig, "num_generations", 1)
    num_iterations: int = preset(PolicyConfig, "num_iterations", 4)
    beta: float = preset(PolicyConfig, "beta", 0.05)
    kl_in_reward: bool = preset(PolicyConfig, "kl_in_reward", True)

    def validate(self) -> None:
        super().validate()
        self.refuse_idle(not (self.beta and self.kl_in_reward), "kl_target")
        self.refuse_idle(not self.kl_target, "kl_horizon")
        self.refuse_idle(self.steps_per_round == 1, "early_stop_kl")


class _PPOAdvantages(Advantages):
    def shaped_rewards(self, groups: list[Group], lengths: list[int]) -> np.ndarray:
        is_cut = np.array([episode.stop_reason == "length" for group in groups for episode in group.episodes])
        rewards = super().shaped_rewards(groups, lengths) - self.args.missing_eos_penalty * is_cut
        if self.args.whiten_rewards and len(scored := rewards[~np.isnan(rewards)]):
            return (rewards - scored.mean()) / (scored.std() + 1e-8)
        return rewards


class PPOTrainer(OnlineTrainer):
    """Takes the arguments of `GRPOTrainer`. To own the loop, leave out the data and call `generate` and `step`.

    Args:
        value_model: A sequence classifier with the model's tokenizer, or the name of a model to make one of.
    """

    config_class = PPOConfig
    advantages_class = _PPOAdvantages
    needs_train_dataset = False

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: Any = None,
        *arguments: Any,
        value_model: Any = None,
        **options: Any,
    ) -> None:
        self._value_model = given_once("value_model", value_model, args, "value_model_name_or_path")
        self._is_stepping = False
        super().__init__(model, reward_funcs, args, *arguments, **options)

    def make_loss(self, policy: Policy) -> ActorCriticLoss:
        if self.optimizer is not None:
            raise InputError("`optimizers` would miss the critic, which is made here. Use `optim` in the config.")
        return ActorCriticLoss(policy, self._value_model)

    # For users who own the loop

    def generate(self, queries: Sequence[Tokens]) -> list[Tensor]:
        """Sample a response to each query, as the config says. Both are token ids."""
        sampler = self.steps.sampler
        if self.train_dataset is None:  # so that it samples from the checkpoint, if the run is resumed
            self.learner.loop.begin()
        if self.learner.loop.has_begun and not self._is_stepping:  # a callback may generate during a round
            self._finish_round()
        sampler.calls += 1
        seed = seed_from(self.args.seed, self.args.process_index, self.state.global_step, sampler.calls)
        episodes = [
            Episode({"prompt": ""}, tokens, seed_from(seed, number))
            for number, tokens in enumerate(self._token_ids(queries, "queries"))
        ]
        if any(sampler.runner.room(episode) < 1 for episode in episodes):
            raise InputError("A query fills the model's context, or `max_length`. Shorten it.")
        with sampler.serving():
            sampler.runner.run(episodes, sampler.generator, sampler.sampling)
        return [torch.tensor(episode.tokens) for episode in episodes]

    def step(
        self,
        queries: Sequence[Tokens],
        responses: Sequence[Tokens],
        scores: Sequence[float | Tensor],
        response_masks: Sequence[Tokens] | None = None,
    ) -> dict[str, float]:
        """Train on one round: this process's queries, their responses, and a score for each.

        A 0 in `response_masks` marks a token that the model did not write. Returns the round's metrics.
        """
        if self.args.needs_generator_logps:
            raise InputError("`step()` is not given the generator's log-probabilities, so turn its correction off.")
        asked, answered = self._token_ids(queries, "queries"), self._token_ids(responses, "responses")
        masks = [[bool(flag) for flag in mask] for mask in response_masks or [[True] * len(row) for row in answered]]
        if not len(asked) == len(answered) == len(scores) or list(map(len, masks)) != list(map(len, answered)):
            raise InputError("Give one response and one score for each query, and masks as long as the responses.")
        if not (np.isfinite([float(score) for score in scores]).all() and all(map(any, masks))):
            raise InputError("Each response needs a finite score, and a token that is not masked.")
        groups = []
        for row, (query, tokens, mask, score) in enumerate(zip(asked, answered, masks, scores, strict=True), 1):
            episode = Episode({}, query, tokens=tokens, sampled=mask)
            episode.stop_reason = "stop" if tokens[-1] in self.steps.sampler.sampling.stop_tokens else "length"
            rewards = np.array([float(score)])
            groups.append(Group(Example((), row), compact([episode]), rewards[:, None], rewards, [{}]))
        self.learner.loop.begin()
        self.training_data.trained_rows.has_gaps = True  # token ids do not say which rows they came from
        groups = gather_object(groups)
        self._finish_round()  # that of a checkpoint, if the run is resumed from the middle of one
        self.lifecycle.metrics.add(rollout_metrics(groups, ["score"]))
        self.steps.begin_round(groups)
        return self._finish_round()

    def _finish_round(self) -> dict[str, float]:
        logs: dict[str, float] = {}
        self._is_stepping = True
        try:
            while self.steps.is_in_round:
                logs |= self.take_step(self.steps.next_step())
        finally:
            self._is_stepping = False
            self.steps.end_round()  # or a call that failed would be finished by the next
        return logs

    def create_optimizer(self, *arguments: Any, **options: Any) -> Any:
        is_new = self.optimizer is None
        optimizer = super().create_optimizer(*arguments, **options)
        if is_new and (rate := self.args.critic_learning_rate):
            own = set(self.loss.critic.module.parameters())
            for group in list(optimizer.param_groups):
                moved = [weight for weight in group["params"] if weight in own]
                group["params"] = [weight for weight in group["params"] if weight not in own]
                optimizer.add_param_group(group | {"params": moved, "lr": rate})
        return optimizer

    def _token_ids(self, rows: Sequence[Tokens], name: str) -> list[list[int]]:
        if not len(rows):
            raise InputError(f"`{name}` must be a list of rows of token ids, and is empty.")
        return [token_ids(row, self.encoder, name) for row in rows]
