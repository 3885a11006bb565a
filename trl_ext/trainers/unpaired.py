"""Trainers on single answers that are labelled desirable or not."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import ceil
from typing import Any

from transformers import TrainerCallback, TrainingArguments

from trl_ext.data.convert import checked_rows
from trl_ext.data.examples import CheckedRow, Reader
from trl_ext.data.problems import BadRows
from trl_ext.data.sources import Source
from trl_ext.data.table import single_answers
from trl_ext.options import POSITIVE, one_of, option
from trl_ext.sequences import Example
from trl_ext.trainers.base import BaseTrainer, choose_reference
from trl_ext.trainers.learner.policy import Policy
from trl_ext.trainers.losses.labels import BCOLoss, KTOLoss
from trl_ext.trainers.losses.objective import ObjectiveConfig
from trl_ext.trainers.plain.collating import Collated, Collation
from trl_ext.trainers.run.data import TrainingData

__all__ = ["BCOConfig", "BCOTrainer", "KTOConfig", "KTOTrainer"]


class _LabelReader(Reader):
    """Takes pairs too, as two rows each."""

    def read(self, source: Source, bad_rows: BadRows) -> Iterator[CheckedRow]:
        for row in checked_rows(self.task, source, bad_rows):
            yield row._replace(values=row.values | {"numbers": (float(row.values["label"]),)})


class _CallByCall(Collation):
    """A padded batch has one answer for each label, so a logged episode goes into it as a row for each call."""

    def collate(self, examples: list[Example]) -> dict[str, Any]:
        return super().collate(list(single_answers(examples)))

    def own_batches(self, examples: list[Example], size: int) -> list[Collated]:
        calls = list(single_answers(examples))
        if len(calls) > len(examples):  # `size` counts episodes, and evaluation expects no more batches than it gives
            size = ceil(len(calls) / ceil(len(examples) / size))
        return super().own_batches(calls, size)


class UnpairedTrainer(BaseTrainer):
    """The arguments are those of TRL's `KTOTrainer`."""

    task = "unpaired"
    collates = True

    def __init__(
        self,
        model: Any,
        ref_model: Any = None,
        args: TrainingArguments | None = None,
        data_collator: Callable[..., Any] | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        compute_metrics: Callable[..., Any] | None = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        quantization_config: Any = None,
        peft_config: Any = None,
    ) -> None:
        self.ref_model = choose_reference(ref_model, args)
        super().__init__(
            model,
            args,
            train_dataset,
            eval_dataset,
            processing_class,
            callbacks,
            optimizers,
            quantization_config=quantization_config,
            peft_config=peft_config,
            data_collator=data_collator,
            compute_metrics=compute_metrics,
        )
        self.plain.collation = _CallByCall(self.lifecycle, self.plain.form)
        self.training_data.collate = self.plain.collation.collate

    @classmethod
    def reader_for(cls, args: Any) -> Reader:
        return _LabelReader(cls.task)


@dataclass
class BCOConfig(ObjectiveConfig):
    """The options of `BCOTrainer`."""

    reward_shift: bool = option(True, "Centre the rewards on their running mean.")


class BCOTrainer(UnpairedTrainer):
    """Trains the reward as a binary classifier of the label."""

    config_class = BCOConfig

    def make_loss(self, policy: Policy) -> BCOLoss:
        return BCOLoss(policy)


@dataclass
class KTOConfig(ObjectiveConfig):
    """The options of `KTOTrainer`, named as in TRL."""

    loss_type: str = option(
        "kto", "kto, or apo_zero_unpaired, which has no KL term.", one_of("kto", "apo_zero_unpaired")
    )
    desirable_weight: float = option(1.0, "The weight of desirable rows. Raise it if they are few.", POSITIVE)
    undesirable_weight: float = option(1.0, "The weight of undesirable rows. Raise it if they are few.", POSITIVE)
    train_sampling_strategy: str = option(
        "sequential", "sequential shuffles once, as in TRL. random does so each epoch."
    )

    def validate(self) -> None:
        super().validate()
        is_enough = self.rows_per_step > 1 or self.loss_type != "kto"
        self.require("per_device_train_batch_size", is_enough, "enough for two rows a step, to estimate the KL")


class KTOTrainer(UnpairedTrainer):
    """Raises desirable answers above, and lowers others below, an estimate of the KL from the reference."""

    config_class = KTOConfig

    def prepare_source(self, data: TrainingData, source: Source, is_training: bool) -> Any:
        examples = data.encode(source)
        if is_training and not source.is_stream:
            examples.shuffle(self.args.seed_of_data)  # once, so that every epoch has the same mismatched rows
        return examples

    def make_loss(self, policy: Policy) -> KTOLoss:
        return KTOLoss(policy)
