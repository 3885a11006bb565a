"""GRPO whose episodes run on while it trains, under the names of TRL's `AsyncGRPOTrainer`."""

from dataclasses import dataclass
from typing import Any, Self

from transformers import TrainerCallback, TrainingArguments

from trl_ext.options import POSITIVE, needless, option, preset, refused
from trl_ext.trainers.online.policy_config import PolicyConfig
from trl_ext.trainers.online.trainer import OnlineTrainer

__all__ = ["AsyncGRPOConfig", "AsyncGRPOTrainer"]

NO_CENTERING = "the loss is GRPO's clipped one, with the same mask on the generator's ratios"


@dataclass
class AsyncGRPOConfig(PolicyConfig):
    """The options of `AsyncGRPOTrainer`. With a `vllm_server_base_url` it generates there, and otherwise locally."""

    asynchronous: bool = preset(PolicyConfig, "asynchronous", True)
    max_completion_length: int = preset(PolicyConfig, "max_completion_length", 2048)
    logging_steps: float = preset(PolicyConfig, "logging_steps", 1)
    lr_scheduler_type: str = preset(PolicyConfig, "lr_scheduler_type", "constant")
    vllm_importance_sampling_mode: str = preset(PolicyConfig, "vllm_importance_sampling_mode", "token_mask")
    vllm_importance_sampling_clip_min: float | None = preset(PolicyConfig, "vllm_importance_sampling_clip_min", 0.5)
    vllm_importance_sampling_clip_max: float | None = preset(PolicyConfig, "vllm_importance_sampling_clip_max", 5.0)
    token_budget: int | None = option(None, "TRL's name for `max_tokens_per_pack`.", POSITIVE, may_change=True)

    weight_sync_steps: int = refused(1, "Weights go to the generator before each round. Raise `steps_per_generation`.")
    score_centering: bool = needless(False, NO_CENTERING)
    num_sampler_logprobs: int = needless(8, NO_CENTERING)
    rollout_worker_timeout: float = needless(300.0, "each tool, agent and request has a timeout of its own")

    def __post_init__(self) -> None:
        if self.vllm_server_base_url:
            self.use_vllm, self.vllm_mode = True, "server"
        self.max_tokens_per_pack = self.max_tokens_per_pack or self.token_budget
        is_one = self.token_budget in (None, self.max_tokens_per_pack)
        self.require("token_budget", is_one, "left out with `max_tokens_per_pack`, as it is another name for that")
        super().__post_init__()

    @classmethod
    def adopt(cls, args: TrainingArguments) -> Self:
        """TRL's config always sets `ignore_data_skip`, which would begin a resumed run's prompts anew."""
        config = super().adopt(args)
        config.ignore_data_skip &= config is args
        return config


class AsyncGRPOTrainer(OnlineTrainer):
    """Trains on whichever groups have ended, so that a slow episode holds up no step."""

    config_class = AsyncGRPOConfig

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: TrainingArguments | None = None,
        train_dataset: Any = None,
        processing_class: Any = None,
        callbacks: list[TrainerCallback] | None = None,
        **others: Any,
    ) -> None:
        super().__init__(
            model, reward_funcs, args, train_dataset, processing_class=processing_class, callbacks=callbacks, **others
        )
