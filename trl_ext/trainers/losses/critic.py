"""PPO's loss: the policy gradient, and that of a critic which is trained beside the policy."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import AutoModelForSequenceClassification

from trl_ext.errors import InputError
from trl_ext.models import loading, tokenizing, trainable
from trl_ext.models.critic import Critic
from trl_ext.objectives import policy as objectives
from trl_ext.step.batch import Batch
from trl_ext.trainers import backends
from trl_ext.trainers.learner.policy import Policy
from trl_ext.trainers.losses.kl import AdaptiveKLController
from trl_ext.trainers.losses.policy import PolicyLoss
from trl_ext.trainers.run.stateful import State

EARLY_STOP_FACTOR = 1.5


class ActorCriticLoss(PolicyLoss):
    """`value_model` is a sequence classifier or its name. `None` puts a value head on the policy."""

    args: Any  # a `PPOConfig`

    def __init__(self, policy: Policy, value_model: Any) -> None:
        super().__init__(policy)
        self.critic = Critic(policy.model, None if value_model is None else _load_value_model(policy, value_model))
        self.needs = replace(self.needs, critic=self.critic)
        self.kl = self.run.add(
            AdaptiveKLController(self.run, self.args.beta, self.args.kl_target, self.args.kl_horizon)
        )

    def __call__(self, batch: Batch) -> Tensor:
        return super().__call__(batch) + self.args.vf_coef * self._value_losses(batch) @ batch.per_token["weights"]

    def metrics(self, batch: Batch) -> dict[str, Tensor]:
        mask = batch.per_token["mask"]
        return super().metrics(batch) | {
            "value": batch.scores.values[mask],
            "returns": batch.per_token["returns"][mask],
            "value_loss": self._value_losses(batch)[mask],
            "approx_kl": _drift(batch),
        }

    def ends_round(self, batch: Batch) -> bool:
        limit = self.args.early_stop_kl
        return bool(limit and _drift(batch).mean() > EARLY_STOP_FACTOR * limit)

    @contextmanager
    def saving_model(self, folder: Path) -> Iterator[None]:
        """The model is saved as it would be without a critic, which goes beside it."""
        with self.critic.detached():
            yield
        self.critic.save(folder, self.args.should_save)

    def load_state_dict(self, state: State, checkpoint: Path | None) -> None:
        if checkpoint:
            self.critic.load(checkpoint)

    def _value_losses(self, batch: Batch) -> Tensor:
        old, returns = batch.per_token["old_values"], batch.per_token["returns"]
        return objectives.value_loss(batch.scores.values, old, returns, self.args.cliprange_value)


def _drift(batch: Batch) -> Tensor:
    """Each token's KL from the policy as it was at the start of the round."""
    return objectives.kl(batch.scores.logps, batch.per_token["old_logps"], "k2")[batch.per_token["mask"]]


def _load_value_model(policy: Policy, model: Any) -> Any:
    options, tokenizer = {"trust_remote_code": policy.args.trust_remote_code}, policy.encoder.tokenizer
    if isinstance(model, str | Path):
        is_hollow = backends.loads_hollow(policy.args)  # it is sharded with the policy
        model = loading.load_model(str(model), options, AutoModelForSequenceClassification, is_hollow=is_hollow)
    loading.set_up_scalar_model(model, tokenizer)
    if not tokenizing.shares_vocabulary(model, policy.model, tokenizer, options):
        raise InputError("The `value_model` has another vocabulary than the model. Take one of its family.")
    trainable.raise_trainable_to_float32(model)
    return model
