"""Reward models."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import TrainerCallback, TrainingArguments

from trl_ext import objectives
from trl_ext.data.examples import Reader
from trl_ext.data.layouts import Row, number_of
from trl_ext.data.problems import RowError
from trl_ext.data.whole_texts import WholeTextEncoder
from trl_ext.options import NOT_NEGATIVE, option, refused
from trl_ext.step.batch import Batch, Step
from trl_ext.trainers.base import BaseTrainer
from trl_ext.trainers.config import BaseConfig
from trl_ext.trainers.learner.policy import Policy
from trl_ext.trainers.losses.lists import as_pairs, count_terms, summed_loss
from trl_ext.trainers.losses.loss import Loss
from trl_ext.trainers.ranked import BEST_WORST, check_takes_lists, list_option

__all__ = ["RMConfig", "RMTrainer", "RewardConfig", "RewardTrainer"]


@dataclass
class RewardConfig(BaseConfig):
    """The options of `RewardTrainer`, named as in TRL."""

    learning_rate: float = option(1e-4, "The peak learning rate.")
    center_rewards_coefficient: float | None = option(None, "Pull rewards toward a mean of 0. Try 0.01.", NOT_NEGATIVE)
    max_length: int | None = option(1024, "Pairs with a longer side are dropped and named. None keeps all.")
    truncation_mode: str = refused("keep_start", "A reward is that of a whole text, so nothing is cut.")
    ranked_lists: str = list_option()

    def validate(self) -> None:
        super().validate()
        self.refuse_idle(self.ranked_lists == "plackett_luce", "center_rewards_coefficient")


class RankLoss(Loss):
    """`centering` is the weight of a pull on the rewards toward a mean of 0."""

    def __init__(self, centering: float, ranked_lists: str) -> None:
        self.centering, self.ranked_lists = centering, ranked_lists

    def view(self, batch: Batch) -> Batch:
        return as_pairs(batch, self.ranked_lists)

    def normaliser(self, step: Step) -> float:
        return count_terms(step, self.ranked_lists)

    def __call__(self, batch: Batch) -> Tensor:
        rewards, (margins,) = batch.scores.values, batch.numbers
        losses = objectives.rm(rewards[0::2], rewards[1::2], margins, self.centering)
        return summed_loss(batch, losses, lambda lists: lists.scores.values)

    def metrics(self, batch: Batch) -> dict[str, Tensor]:
        rewards = batch.scores.values
        margins = rewards[0::2] - rewards[1::2]
        extremes = {"min_reward": rewards.min(), "max_reward": rewards.max()}
        return {"accuracy": margins > 0, "margin": margins, "mean_reward": rewards, **extremes}


class RewardTrainer(BaseTrainer):
    """Trains a sequence classifier to score the chosen text above the rejected one, by a row's `margin` if any."""

    config_class = RewardConfig
    trains_a_classifier = True
    encoder_class = WholeTextEncoder
    task = "ranking"
    collates = True

    def __init__(
        self,
        model: Any,
        args: TrainingArguments | None = None,
        data_collator: Callable[..., Any] | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        compute_metrics: Callable[..., Any] | None = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        optimizer_cls_and_kwargs: tuple[type[torch.optim.Optimizer], dict[str, Any]] | None = None,
        preprocess_logits_for_metrics: Callable[..., Any] | None = None,
        quantization_config: Any = None,
        peft_config: Any = None,
    ) -> None:
        super().__init__(
            model,
            args,
            train_dataset,
            eval_dataset,
            processing_class,
            callbacks,
            optimizers,
            optimizer_cls_and_kwargs,
            quantization_config,
            peft_config,
            data_collator=data_collator,
            compute_metrics=compute_metrics,
            preprocess_logits_for_metrics=preprocess_logits_for_metrics,
        )

    @classmethod
    def reader_for(cls, args: Any) -> Reader:
        read_margin = _refuse_margin if args.ranked_lists == "plackett_luce" else _read_margin
        return Reader(cls.task, numbers=read_margin, keeps_lists=args.ranked_lists != BEST_WORST)

    def make_loss(self, policy: Policy) -> RankLoss:
        return RankLoss(self.args.center_rewards_coefficient or 0.0, self.args.ranked_lists)

    def _check_hooks(self) -> None:
        check_takes_lists(self)
        super()._check_hooks()


RMConfig, RMTrainer = RewardConfig, RewardTrainer  # oxRL's name


def _read_margin(row: Row) -> tuple[float]:
    return (0.0 if row.get("margin") in (None, "") else number_of(row["margin"], "margin"),)


def _refuse_margin(row: Row) -> tuple[float]:
    if any(_read_margin(row)):
        raise RowError("`margin` has no place in plackett_luce; remove it, or set `ranked_lists` to all_pairs")
    return (0.0,)
