"""Supervised fine-tuning."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from transformers import TrainerCallback, TrainingArguments

from trl_ext.data.encoding import EncodingOptions
from trl_ext.data.examples import Reader, fields_of
from trl_ext.data.mixing import MixedData
from trl_ext.data.packing import PackedData, PackedStream
from trl_ext.data.raw import has_transform
from trl_ext.data.sources import Source
from trl_ext.errors import InputError, logger
from trl_ext.functions import load_function
from trl_ext.objectives import dft, nll
from trl_ext.options import BELOW_ONE, option, refuse_idle
from trl_ext.trainers.answers import AnswerScorer, ScoreFunction
from trl_ext.trainers.base import BaseTrainer
from trl_ext.trainers.config import BaseConfig, given_once
from trl_ext.trainers.learner.policy import Policy
from trl_ext.trainers.losses.tokens import TokenLoss
from trl_ext.trainers.run.data import TrainingData

__all__ = ["CPTConfig", "CPTTrainer", "SFTConfig", "SFTTrainer"]

LOSSES = {"nll": nll, "chunked_nll": nll, "dft": dft}


@dataclass
class SFTConfig(BaseConfig):
    """The options of `SFTTrainer`, named as in TRL."""

    _VALID_DICT_FIELDS: ClassVar = [*BaseConfig._VALID_DICT_FIELDS, "dataset_kwargs"]

    learning_rate: float = option(2e-5, "The peak learning rate.")
    completion_only_loss: bool | None = option(None, "Leave the prompt out of the loss. None does if there is one.")
    assistant_only_loss: bool = option(False, "In conversations, train on the assistant's turns alone.")
    loss_type: str = option("nll", "nll, or dft for dynamic fine-tuning.")
    dataset_text_field: str = option("text", "The column that holds plain text.")
    packing: bool = option(False, "Count batches in blocks of `max_length` tokens instead of rows.")
    packing_strategy: str = option("bfd", "bfd cuts a long row, and bfd_split goes on with it. wrapped joins the rows.")
    eval_packing: bool | None = option(None, "`packing` for evaluation. None follows `packing`.", may_change=True)
    shuffle_dataset: bool = option(False, "Shuffle the rows, even under `train_sampling_strategy=sequential`.")
    dataset_kwargs: dict[str, Any] | str | None = option(
        None, "Only `skip_prepare_dataset`: the collator reads the rows."
    )
    label_smoothing_factor: float = option(0.0, "Move this share of each label to all tokens. It is slower.", BELOW_ONE)
    eval_score_func: str | None = option(
        None, "file.py:function. Evaluation then generates answers and scores them.", may_change=True
    )
    eval_max_new_tokens: int = option(256, "The longest answer that evaluation generates.", may_change=True)
    eval_num_answers: int | None = option(64, "How many evaluation rows to answer. None answers all.", may_change=True)

    def validate(self) -> None:
        super().validate()
        self.require_one_of("loss_type", tuple(LOSSES))
        self.require_one_of("packing_strategy", ("bfd", "bfd_split", "wrapped"))
        if (strategy := self.packing_strategy) != "bfd":
            self.require("packing", self.packing, f"on for {strategy}")
            self.require("eval_packing", self.eval_packing is not False, f"on for {strategy}")
            self.require("truncation_mode", self.truncation_mode == "keep_start", f"left out: {strategy} cuts nothing")
        self.require("label_smoothing_factor", not self.label_smoothing_factor or self.loss_type != "dft", "0 for dft")
        self.require(
            "max_length", bool(self.max_length) or not (self.packing or self.eval_packing), "set for `packing`"
        )
        self.require(
            "dataset_kwargs", set(self.dataset_kwargs or ()) <= {"skip_prepare_dataset"}, "`skip_prepare_dataset` alone"
        )
        self.require("eval_max_new_tokens", self.eval_max_new_tokens > 0, "positive")
        self.require("eval_num_answers", self.eval_num_answers is None or self.eval_num_answers > 0, "positive")
        if self.shuffle_dataset and self.train_sampling_strategy == "sequential":
            self.train_sampling_strategy = "random"

    @property
    def skips_preparing(self) -> bool:
        options: Any = self.dataset_kwargs or {}
        return bool(options.get("skip_prepare_dataset"))


class SFTTrainer(BaseTrainer):
    """Trains on text, completions or conversations. The arguments are those of TRL's `SFTTrainer`, and one more.

    Args:
        eval_score_func: Called as `f(prompts=..., completions=..., references=..., **columns)` with answers that
            evaluation generates. Returns a number for each, or a dict of such lists.
    """

    config_class = SFTConfig
    task = "sft"
    collates = True

    def __init__(
        self,
        model: Any,
        args: TrainingArguments | None = None,
        data_collator: Callable[..., Any] | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        compute_loss_func: Callable[..., Any] | None = None,
        compute_metrics: Callable[..., Any] | None = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        optimizer_cls_and_kwargs: tuple[type[torch.optim.Optimizer], dict[str, Any]] | None = None,
        preprocess_logits_for_metrics: Callable[..., Any] | None = None,
        quantization_config: Any = None,
        peft_config: Any = None,
        formatting_func: Callable[[dict[str, Any]], str] | None = None,
        eval_score_func: ScoreFunction | None = None,
    ) -> None:
        score_func = given_once("eval_score_func", eval_score_func, args, "eval_score_func")
        if isinstance(args, SFTConfig):
            refuse_idle(args, not score_func, "needs `eval_score_func`", "eval_max_new_tokens", "eval_num_answers")
        if compute_loss_func and (
            getattr(args, "loss_type", "") == "dft" or getattr(args, "label_smoothing_factor", 0)
        ):
            raise InputError("`compute_loss_func` replaces the loss, so leave out dft and `label_smoothing_factor`.")
        self._formatting_func = formatting_func
        self._score_func = load_function(score_func) if isinstance(score_func, str) else score_func
        self._scorers: dict[int, AnswerScorer] = {}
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
            compute_loss_func=compute_loss_func,
            compute_metrics=compute_metrics,
            preprocess_logits_for_metrics=preprocess_logits_for_metrics,
        )

    def make_loss(self, policy: Policy) -> TokenLoss:
        return TokenLoss(LOSSES[self.args.loss_type])

    @classmethod
    def reader_for(cls, args: Any) -> Reader:
        needs_turns = bool(args.assistant_only_loss or args.completion_only_loss)
        return Reader(cls.task, args.dataset_text_field, needs_turns=needs_turns)

    @classmethod
    def encoding_for(cls, args: Any, model_config: Any) -> EncodingOptions:
        return replace(
            super().encoding_for(args, model_config),
            max_length=args.max_length if args.packing_strategy == "bfd" else None,
            completion_only_loss=args.completion_only_loss,
            assistant_only_loss=args.assistant_only_loss,
        )

    def reader(self) -> Reader:
        return replace(super().reader(), formatting_func=self._formatting_func)

    def takes_raw_rows(self, dataset: Any, collator: Any) -> bool:
        args = self.args
        has_pictures = not {"image", "images"}.isdisjoint(getattr(dataset, "column_names", None) or ())
        if not ((collator and has_pictures) or (args.skips_preparing and (collator or has_transform(dataset)))):
            return False
        args.require("system_prompt", not args.system_prompt, "left out where a collator reads the rows as they are")
        of_preparing = {"formatting_func": self._formatting_func, "eval_score_func": self._score_func}
        of_preparing |= {
            name: getattr(args, name) for name in ("packing", "assistant_only_loss", "completion_only_loss")
        }
        for name in filter(of_preparing.get, of_preparing):
            logger.warning(f"`{name}` has no effect, as the collator is given the rows as they are.")
        return True

    def prepare_source(self, data: TrainingData, source: Source, is_training: bool) -> Any:
        args = self.args
        if source.is_stream and args.shuffle_dataset and is_training:
            raise InputError("`shuffle_dataset` cannot shuffle a stream. Call its own `shuffle` first.")
        if args.skips_preparing and "input_ids" not in fields_of(source):
            raise InputError("`skip_prepare_dataset` needs rows of `input_ids`, or a `data_collator` that makes them.")
        examples = data.encode(source)
        if args.packing if is_training or args.eval_packing is None else args.eval_packing:
            kind = PackedStream if source.is_stream else PackedData
            examples = kind(examples, args.max_length, wraps=args.packing_strategy == "wrapped")
        if self._score_func and not is_training:
            self._scorers[id(examples)] = AnswerScorer(
                self._score_func, source, self.reader(), self.encoder, args.eval_num_answers
            )
        return examples

    def extra_eval_metrics(self, data: Any) -> dict[str, float]:
        if isinstance(data, MixedData):
            parts = {source: self.extra_eval_metrics(part) for source, part in data.parts.items()}
            return {f"{name}/{source}": value for source, metrics in parts.items() for name, value in metrics.items()}
        if id(data) not in self._scorers:
            return {}
        args = self.args
        generator = self.learner.policy.local_generator(args.per_device_eval_batch_size)
        return self._scorers[id(data)].score(self.model, generator, args.eval_max_new_tokens)


@dataclass
class CPTConfig(SFTConfig):
    """The options of `CPTTrainer`."""

    packing: bool = option(True, "Count batches in blocks of `max_length` tokens instead of rows.")
    packing_strategy: str = option("bfd_split", "bfd_split loses no token. bfd cuts long documents.")


class CPTTrainer(SFTTrainer):
    """Continued pretraining on every token of raw documents. No document attends to another."""

    config_class = CPTConfig
    task = "text"
