"""Proximal policy optimisation, with a critic."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object
from torch import Tensor
from transformers import AutoModelForSequenceClassification

from trl_ext.engine import Request, Scores
from trl_ext.errors import InputError
from trl_ext.generation.episodes import Episode
from trl_ext.models import loading, tokenizing, trainable
from trl_ext.models.critic import Critic
from trl_ext.objectives import policy
from trl_ext.options import NOT_NEGATIVE, POSITIVE, option, preset
from trl_ext.seeds import seed_from
from trl_ext.sequences import Example
from trl_ext.step.batch import Batch, Step
from trl_ext.trainers import backends
from trl_ext.trainers.config import given_once
from trl_ext.trainers.online.groups import Group, compact
from trl_ext.trainers.online.policy import PolicyTrainer
from trl_ext.trainers.online.policy_config import PolicyConfig
from trl_ext.trainers.online.reports import rollout_metrics
from trl_ext.trainers.stepping import SteppedTrainer

__all__ = ["PPOConfig", "PPOTrainer"]

Tokens = Sequence[int] | Tensor

LARGEST_KL_ERROR = 0.2
EARLY_STOP_FACTOR = 1.5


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


class PPOTrainer(PolicyTrainer, SteppedTrainer):
    """Takes the arguments of `GRPOTrainer`. To own the loop, leave out the data and call `generate` and `step`.

    Args:
        value_model: A sequence classifier with the model's tokenizer, or the name of a model to make one of.
    """

    config_class = PPOConfig
    has_critic = True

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
        self._calls_of_generate = 0
        super().__init__(model, reward_funcs, args, *arguments, **options)

    def setup(self) -> None:
        super().setup()
        model, args = self._value_model, self.args
        if self.optimizer is not None:
            raise InputError("`optimizers` would miss the critic, which is made here. Use `optim` in the config.")
        options = {"trust_remote_code": args.trust_remote_code}
        if isinstance(model, str | Path):
            is_hollow = backends.loads_hollow(args)  # it is sharded with the policy
            model = loading.load_model(str(model), options, AutoModelForSequenceClassification, is_hollow=is_hollow)
        if model is not None:
            loading.set_up_scalar_model(model, self.encoder.tokenizer)
            if not tokenizing.shares_vocabulary(model, self.model, self.encoder.tokenizer, options):
                raise InputError("The `value_model` has another vocabulary than the model. Take one of its family.")
            trainable.raise_trainable_to_float32(model)
        self.critic = Critic(self.model, model)

    # For users who own the loop

    def generate(self, queries: Sequence[Tokens]) -> list[Tensor]:
        """Sample a response to each query, as the config says. Both are token ids."""
        self._calls_of_generate += 1
        seed = seed_from(self.args.seed, self.args.process_index, self.state.global_step, self._calls_of_generate)
        episodes = [
            Episode({"prompt": ""}, tokens, seed_from(seed, number))
            for number, tokens in enumerate(self._checked(queries, "queries"))
        ]
        if any(self.rollouts.runner.room(episode) < 1 for episode in episodes):
            raise InputError("A query fills the model's context, or `max_length`. Shorten it.")
        with self.rollouts.serving():
            self.rollouts.runner.run(episodes, self.rollouts.generator, self.sampling)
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
        if self.needs_generators_logps:
            raise InputError("`step()` is not given the generator's log-probabilities, so turn its correction off.")
        asked, answered = self._checked(queries, "queries"), self._checked(responses, "responses")
        masks = [[bool(flag) for flag in mask] for mask in response_masks or [[True] * len(it) for it in answered]]
        if not len(asked) == len(answered) == len(scores) or list(map(len, masks)) != list(map(len, answered)):
            raise InputError("Give one response and one score for each query, and masks as long as the responses.")
        if not (np.isfinite([float(score) for score in scores]).all() and all(map(any, masks))):
            raise InputError("Each response needs a finite score, and a token that is not masked.")
        groups = []
        for row, (query, tokens, mask, score) in enumerate(zip(asked, answered, masks, scores, strict=True), 1):
            episode = Episode({}, query, tokens=tokens, sampled=mask)
            episode.stop_reason = "stop" if tokens[-1] in self.sampling.stop_tokens else "length"
            rewards = np.array([float(score)])
            groups.append(Group(Example((), row), compact([episode]), rewards[:, None], rewards, [{}]))
        self.start_stepping()
        self.trained_rows.has_gaps = True  # token ids do not say which rows they came from
        groups = gather_object(groups)
        self.means.add(rollout_metrics(groups, ["score"]))
        self.begin_round(groups)
        logs: dict[str, float] = {}
        while (step := self.next_step()) is not None:
            logs |= self.take_step(step)
        return logs

    def _checked(self, rows: Sequence[Tokens], name: str) -> list[list[int]]:
        vocabulary = self.encoder.options.vocabulary or 2**31
        arrays = [np.asarray(row.cpu() if isinstance(row, Tensor) else row) for row in rows]
        for row in arrays or [np.array([])]:
            if row.ndim != 1 or row.dtype.kind != "i" or not len(row) or row.min() < 0 or row.max() >= vocabulary:
                raise InputError(f"`{name}` must be a list of rows of token ids, none empty or padded.")
        return [row.tolist() for row in arrays]

    # The critic

    def request(self) -> Request:
        return replace(super().request(), critic=self.critic)

    def score_round(self, step: Step, batch_size: int) -> Scores:
        with self.critic.active(self.runner.engine):
            return super().score_round(step, batch_size)

    def backward(self, step: Step) -> Tensor:
        with self.critic.active(self.runner.engine):
            return super().backward(step)

    def evaluation_loop(self, *arguments: Any, **options: Any) -> Any:
        with self.critic.active(self.runner.engine):
            return super().evaluation_loop(*arguments, **options)

    def create_optimizer(self, *arguments: Any, **options: Any) -> Any:
        is_new = self.optimizer is None
        optimizer = super().create_optimizer(*arguments, **options)
        if is_new and (rate := self.args.critic_learning_rate):
            own = set(self.critic.module.parameters())
            for group in list(optimizer.param_groups):
                moved = [weight for weight in group["params"] if weight in own]
                group["params"] = [weight for weight in group["params"] if weight not in own]
                optimizer.add_param_group(group | {"params": moved, "lr": rate})
        return optimizer

    def batch_loss(self, batch: Batch) -> Tensor:
        return super().batch_loss(batch) + self.args.vf_coef * self._value_losses(batch) @ batch.per_token["weights"]

    def batch_metrics(self, batch: Batch) -> dict[str, Tensor]:
        mask, limit = batch.per_token["mask"], self.args.early_stop_kl
        drift = policy.kl(batch.scores.logps, batch.per_token["old_logps"], "k2")[mask]
        if limit and not self.is_evaluating and drift.mean() > EARLY_STOP_FACTOR * limit:
            self.end_round()
        values = {
            "value": batch.scores.values,
            "returns": batch.per_token["returns"],
            "value_loss": self._value_losses(batch),
        }
        return super().batch_metrics(batch) | {name: it[mask] for name, it in values.items()} | {"approx_kl": drift}

    def _value_losses(self, batch: Batch) -> Tensor:
        old, returns = batch.per_token["old_values"], batch.per_token["returns"]
        return policy.value_loss(batch.scores.values, old, returns, self.args.cliprange_value)

    # Rewards and the KL

    def shaped_rewards(self, groups: list[Group], lengths: list[int]) -> np.ndarray:
        is_cut = np.array([episode.stop_reason == "length" for group in groups for episode in group.episodes])
        rewards = super().shaped_rewards(groups, lengths) - self.args.missing_eos_penalty * is_cut
        if self.args.whiten_rewards and len(scored := rewards[~np.isnan(rewards)]):
            return (rewards - scored.mean()) / (scored.std() + 1e-8)
        return rewards

    def note_kl(self, per_token: Tensor, step: Step) -> None:
        """Ziegler 2019, arXiv 1909.08593."""
        super().note_kl(per_token, step)
        self.means.add({"kl_coef": torch.tensor(self.kl_coef)})
        if self.args.kl_target and not self.is_evaluating:
            error = per_token.sum().item() / len(step.examples) / self.args.kl_target - 1
            self.kl_coef *= (
                1
                + float(np.clip(error, -LARGEST_KL_ERROR, LARGEST_KL_ERROR)) * len(step.examples) / self.args.kl_horizon
            )

    # Saving

    def note_step_state(self, undo: ExitStack) -> None:
        super().note_step_state(undo)
        undo.callback(setattr, self, "kl_coef", self.kl_coef)

    def save_model(self, output_dir: str | None = None, *arguments: Any, **options: Any) -> None:
        """The model is saved as it would be without a critic, which goes beside it."""
        with self.critic.detached():
            super().save_model(output_dir, *arguments, **options)
        self.critic.save(Path(output_dir or self.args.output_dir), self.args.should_save)

    def save_state(self, checkpoint: Path) -> dict[str, Any]:
        return super().save_state(checkpoint) | {"kl_coef": self.kl_coef}

    def before_training(self, checkpoint: Path | None, state: dict[str, Any]) -> None:
        super().before_training(checkpoint, state)
        self.kl_coef = state["kl_coef"] if checkpoint and self.args.kl_target else self.args.beta
        if checkpoint:
            self.critic.load(checkpoint)
