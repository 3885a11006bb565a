"""RFT and distillation in rounds, on answers that the model generates."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch

from trl_ext.data.candidates import select
from trl_ext.options import POSITIVE, option, preset
from trl_ext.sequences import Example
from trl_ext.trainers.kd import TeacherConfig, TeacherTrainer
from trl_ext.trainers.online.config import OnlineConfig
from trl_ext.trainers.online.groups import Group
from trl_ext.trainers.online.loop import OnlineTrainer
from trl_ext.trainers.rft import SelectionConfig
from trl_ext.trainers.sft import TokenTrainer

__all__ = ["OnlineKDConfig", "OnlineKDTrainer", "OnlineRFTConfig", "OnlineRFTTrainer"]


@dataclass
class OnlineRFTConfig(OnlineConfig, SelectionConfig):
    """The options of `OnlineRFTTrainer`."""

    learning_rate: float = preset(OnlineConfig, "learning_rate", 2e-5)


class OnlineRFTTrainer(OnlineTrainer, TokenTrainer):
    """Each round, fine-tunes on the completions that `RFTTrainer` would keep."""

    config_class = OnlineRFTConfig
    needs_spread = False

    def examples_from(self, groups: list[Group]) -> list[Example]:
        candidates = [
            (number, reward, Example((episode.sequence,), group.example.row))
            for number, group in enumerate(groups)
            for episode, reward in zip(group.episodes, group.rewards, strict=True)
        ]
        scored = (candidate for candidate in candidates if not np.isnan(candidate[1]))
        kept = list(select(scored, self.args.reward_threshold, self.args.keep_best))
        self.means.add({"frac_skipped": torch.arange(len(candidates)) >= len(kept)})
        return kept


@dataclass
class OnlineKDConfig(OnlineConfig, TeacherConfig):
    """The options of `OnlineKDTrainer`."""

    _VALID_DICT_FIELDS: ClassVar = [*OnlineConfig._VALID_DICT_FIELDS, "teacher_model_init_kwargs"]

    learning_rate: float = preset(OnlineConfig, "learning_rate", 2e-5)
    num_generations: int = preset(OnlineConfig, "num_generations", 1)
    temperature: float = option(1.0, "The logits are divided by this, in sampling and in the divergence.", POSITIVE)
    divergence: str = preset(TeacherConfig, "divergence", "reverse_kl")
    alpha: float = preset(TeacherConfig, "alpha", 0.0)


class OnlineKDTrainer(OnlineTrainer, TeacherTrainer):
    """Distils a `teacher_model` on the student's own completions. Any rewards are only logged."""

    config_class = OnlineKDConfig
    needs_rewards = False
