"""GRPO and its kin. They differ only in their defaults, and each takes the others' options."""

from dataclasses import dataclass
from typing import Any

from trl_ext.objectives import policy
from trl_ext.options import Default, preset
from trl_ext.trainers.online.policy_config import PolicyConfig
from trl_ext.trainers.online.trainer import OnlineTrainer

__all__ = [
    "CISPOConfig",
    "CISPOTrainer",
    "DAPOConfig",
    "DAPOTrainer",
    "DrGRPOConfig",
    "DrGRPOTrainer",
    "GMPOConfig",
    "GMPOTrainer",
    "GRPOConfig",
    "GRPOTrainer",
    "GSPOConfig",
    "GSPOTrainer",
    "RLOOConfig",
    "RLOOTrainer",
    "ReMaxConfig",
    "ReMaxTrainer",
    "ReinforcePPConfig",
    "ReinforcePPTrainer",
    "SAPOConfig",
    "SAPOTrainer",
    "SGRPOConfig",
    "SGRPOTrainer",
]

DAPO_UPPER_BOUND = 0.28


@dataclass
class GRPOConfig(PolicyConfig):
    """The options of `GRPOTrainer`, named as in TRL."""


class GRPOTrainer(OnlineTrainer):
    """Raises the completions that beat their prompt's others. Its defaults are TRL's."""

    config_class = GRPOConfig


@dataclass
class DrGRPOConfig(PolicyConfig):
    """The options of `DrGRPOTrainer`."""

    loss_type: str = preset(PolicyConfig, "loss_type", "dr_grpo")
    scale_rewards: str = preset(PolicyConfig, "scale_rewards", "none")


class DrGRPOTrainer(OnlineTrainer):
    """GRPO that divides by neither a group's spread nor a completion's length."""

    config_class = DrGRPOConfig


@dataclass
class DAPOConfig(PolicyConfig):
    """The options of `DAPOTrainer`."""

    epsilon_high: float | None = preset(PolicyConfig, "epsilon_high", Default(DAPO_UPPER_BOUND))
    dynamic_sampling: bool = preset(PolicyConfig, "dynamic_sampling", True)

    def upper_bound(self) -> float | None:
        return DAPO_UPPER_BOUND if self.loss in (policy.ppo_clip, policy.clip_cov) else None

    def validate(self) -> None:
        if self.overlong_buffer is None and not self.mask_truncated_completions and self.estimator != "gdpo":
            self.overlong_buffer = (self.max_completion_length or 0) // 5  # the paper's 4,096 of 20,480
        super().validate()


class DAPOTrainer(OnlineTrainer):
    """GRPO with a wider upper clip, dynamic sampling and a penalty on long completions."""

    config_class = DAPOConfig


@dataclass
class GSPOConfig(PolicyConfig):
    """The options of `GSPOTrainer`."""

    loss_type: str = preset(PolicyConfig, "loss_type", "gspo")
    epsilon: float = preset(PolicyConfig, "epsilon", Default(0.0003))
    epsilon_high: float | None = preset(PolicyConfig, "epsilon_high", Default(0.0004))


class GSPOTrainer(OnlineTrainer):
    """Clips one ratio for each completion."""

    config_class = GSPOConfig


@dataclass
class CISPOConfig(PolicyConfig):
    """The options of `CISPOTrainer`."""

    loss_type: str = preset(PolicyConfig, "loss_type", "cispo")


class CISPOTrainer(OnlineTrainer):
    """Clips a token's weight, so that no token loses its gradient."""

    config_class = CISPOConfig


@dataclass
class SAPOConfig(PolicyConfig):
    """The options of `SAPOTrainer`."""

    loss_type: str = preset(PolicyConfig, "loss_type", "sapo")


class SAPOTrainer(OnlineTrainer):
    """A smooth gate in place of the clip."""

    config_class = SAPOConfig


@dataclass
class GMPOConfig(PolicyConfig):
    """The options of `GMPOTrainer`."""

    loss_type: str = preset(PolicyConfig, "loss_type", "gmpo")
    epsilon: float = preset(PolicyConfig, "epsilon", Default(0.4))


class GMPOTrainer(OnlineTrainer):
    """Takes the geometric mean of a completion's clipped ratios."""

    config_class = GMPOConfig


@dataclass
class SGRPOConfig(PolicyConfig):
    """The options of `SGRPOTrainer`."""

    use_bias_correction_kl: bool = preset(PolicyConfig, "use_bias_correction_kl", False)

    def advantage_options(self) -> dict[str, Any]:
        return ({"eps": 1e-8} if self.estimator == "grpo" else {}) | super().advantage_options()


class SGRPOTrainer(OnlineTrainer):
    """oxRL's GRPO: a token mean, with a plain KL term."""

    config_class = SGRPOConfig


@dataclass
class RLOOConfig(PolicyConfig):
    """The options of `RLOOTrainer`."""

    loss_type: str = preset(PolicyConfig, "loss_type", "sequence_clip")
    advantage_estimator: str = preset(PolicyConfig, "advantage_estimator", "rloo")
    num_generations: int = preset(PolicyConfig, "num_generations", 2)
    beta: float = preset(PolicyConfig, "beta", 0.05)
    kl_in_reward: bool = preset(PolicyConfig, "kl_in_reward", True)


class RLOOTrainer(OnlineTrainer):
    """REINFORCE with the mean of a prompt's other completions as the baseline. Its defaults are TRL's."""

    config_class = RLOOConfig


@dataclass
class ReinforcePPConfig(PolicyConfig):
    """The options of `ReinforcePPTrainer`."""

    advantage_estimator: str = preset(PolicyConfig, "advantage_estimator", "reinforce_pp")
    num_generations: int = preset(PolicyConfig, "num_generations", 1)
    beta: float = preset(PolicyConfig, "beta", 0.01)
    kl_in_reward: bool = preset(PolicyConfig, "kl_in_reward", True)


class ReinforcePPTrainer(OnlineTrainer):
    """REINFORCE++: whitens the returns over the round, so one completion a prompt is enough."""

    config_class = ReinforcePPConfig


@dataclass
class ReMaxConfig(PolicyConfig):
    """The options of `ReMaxTrainer`."""

    loss_type: str = preset(PolicyConfig, "loss_type", "reinforce")
    advantage_estimator: str = preset(PolicyConfig, "advantage_estimator", "remax")
    num_generations: int = preset(PolicyConfig, "num_generations", 1)
    beta: float = preset(PolicyConfig, "beta", 0.05)
    kl_in_reward: bool = preset(PolicyConfig, "kl_in_reward", True)


class ReMaxTrainer(OnlineTrainer):
    """REINFORCE with the greedy completion's reward as the baseline."""

    config_class = ReMaxConfig
