"""Trainers that compare the policy with a reference model."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import TrainerCallback, TrainingArguments

from trl_ext.engine import Engine, Request
from trl_ext.errors import InputError
from trl_ext.models.reference import Reference
from trl_ext.options import needless, option, refuse_idle
from trl_ext.sequences import Example
from trl_ext.step.batch import Step
from trl_ext.step.loader import FixedLoader, Loader
from trl_ext.step.reference_scores import ReferenceScores
from trl_ext.step.runner import StepRunner
from trl_ext.step.schedule import Schedule
from trl_ext.trainers.base import BaseTrainer
from trl_ext.trainers.config import BaseConfig, given_once
from trl_ext.trainers.run import BASE_WEIGHTS

OF_SYNCING = ("ref_model_mixup_alpha", "ref_model_sync_steps")


@dataclass
class ReferenceConfig(BaseConfig):
    ref_model_name_or_path: str | None = option(None, "The reference, if it is not the model as it was at the start.")
    sync_ref_model: bool = option(False, "Move the reference toward the policy at intervals (TR-DPO).")
    ref_model_mixup_alpha: float = option(0.6, "How far each sync moves the reference, from 0 to 1.")
    ref_model_sync_steps: int = option(512, "Steps between syncs.")
    precompute_ref_log_probs: bool = needless(
        False, "a frozen reference is always scored ahead and cached, on a fixed data set"
    )
    precompute_ref_batch_size: int | None = needless(None, "the reference is scored in the packs that training uses")

    def validate(self) -> None:
        super().validate()
        self.require("ref_model_mixup_alpha", 0 <= self.ref_model_mixup_alpha <= 1, "from 0 to 1")
        self.require(
            "ref_model_sync_steps", self.ref_model_sync_steps is None or self.ref_model_sync_steps > 0, "positive"
        )
        if self.sync_ref_model and self.precompute_ref_log_probs:
            raise InputError("`sync_ref_model` moves the reference, so `precompute_ref_log_probs` would be stale.")
        refuse_idle(self, not self.sync_ref_model, "needs `sync_ref_model`", *OF_SYNCING)

    def objective(self) -> dict[str, Any]:
        idle = () if self.sync_ref_model else OF_SYNCING
        return {name: value for name, value in super().objective().items() if name not in idle}


class ReferenceTrainer(BaseTrainer):
    """Adds the reference's log-probabilities to each batch. The arguments are those of TRL's `DPOTrainer`."""

    needs_reference = True
    rows_are_fixed = True  # so that the reference can score them ahead

    def __init__(
        self,
        model: Any,
        ref_model: Any = None,
        args: TrainingArguments | None = None,
        data_collator: None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        compute_metrics: None = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        quantization_config: Any = None,
        peft_config: Any = None,
    ) -> None:
        if isinstance(ref_model, TrainingArguments):
            raise InputError("The second argument is `ref_model`. Pass the config by name, as `args=`.")
        ref_model = given_once("ref_model", ref_model, args, "ref_model_name_or_path")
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
        if not self.uses_reference and (ref_model is not None or self.args.sync_ref_model):
            raise InputError("This loss has no reference model, so leave out `ref_model` and `sync_ref_model`.")
        load = partial(self.model_loader.load_reference, accelerator=self.accelerator)
        if isinstance(ref_model, str | Path):
            ref_model = load(str(ref_model), is_given=True)
        elif ref_model is not None and ref_model is model:
            ref_model = self.model  # to be refused, even if an adapter has been put around it
        if ref_model is not None and ref_model.config.get_text_config().vocab_size < len(self.encoder.tokenizer):
            raise InputError("`ref_model` has a smaller vocabulary than the tokenizer. They must share their tokens.")
        self.ref_model = ref_model
        share = self.args.ref_model_mixup_alpha if self.args.sync_ref_model else None
        self.reference = Reference(self.model, ref_model, load, share)
        self._scores: ReferenceScores | None = None
        self._second_runner: StepRunner | None = None
        self._steps_repeated = 0  # of the epoch that `ignore_data_skip` begins afresh

    @property
    def uses_reference(self) -> bool:
        """Override this where it depends on the config."""
        return self.needs_reference

    @property
    def reference_depends_on_step(self) -> bool:
        """Whether `reference_step` makes sequences out of several rows, so that each step must be scored ahead."""
        return False

    def reference_step(self, examples: list[Example]) -> Step:
        """What the reference is to score for a step."""
        return Step(examples)

    def make_step(self, examples: list[Example], batch_size: int) -> Step:
        step = self.reference_step(examples)
        if self.uses_reference:
            step.per_token["reference"] = (self._scores or self._open_reference()).logps(step, batch_size)
            if not self.reference.is_a_second_model:  # or one that was released would stay on the device
                self._second_runner = None
        return step

    @contextmanager
    def reference_model(self) -> Iterator[Any]:
        """A model with the reference's weights, on the device. All processes enter this together."""
        self.reference.begin()
        with self.reference.model() as model:
            yield self._runner_for(model).engine.model

    def training_step(self, model: Any, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Tensor:
        with self._scores.training(self.state.global_step - self._steps_repeated) if self._scores else nullcontext():
            return super().training_step(model, inputs, num_items_in_batch)

    def evaluation_loop(self, dataloader: Loader, *arguments: Any, **options: Any) -> Any:
        with ExitStack() as stack:
            if self.uses_reference and isinstance(dataloader, FixedLoader):
                scores = self._scores or self._open_reference()
                if not scores.is_live:
                    stack.enter_context(scores.evaluating(self._evaluation_schedule(dataloader)))
            return super().evaluation_loop(dataloader, *arguments, **options)

    def before_training(self, checkpoint: Path | None, state: dict[str, Any]) -> None:
        super().before_training(checkpoint, state)
        if not self.uses_reference:
            return
        self.reference.begin(self._objective.get(BASE_WEIGHTS))
        if checkpoint:
            self.reference.restore(checkpoint, state["reference"])
        if self._open_reference().is_live:
            self.reference.keep()
        elif checkpoint and not self.reference.policy_has_moved:  # the checkpoint is about to replace the weights
            self.reference.keep(is_parked=True)
        self.reference.policy_has_moved |= checkpoint is not None

    def begin_training(self) -> None:
        super().begin_training()
        if self._scores is None or self._scores.is_live:
            return
        args = self.args
        training = self._schedule(self.get_train_dataloader(), self.state.max_steps, args.per_device_train_batch_size)
        evaluations = [self._evaluation_schedule(self.get_eval_dataloader(data)) for data in self._eval_sets()]
        is_quiet = args.disable_tqdm or not self.is_world_process_zero()
        self._steps_repeated = self.state.global_step % training.steps_per_epoch if args.ignore_data_skip else 0
        self._scores.begin_run([training, *evaluations], self.state.global_step - self._steps_repeated, is_quiet)

    def after_step(self) -> None:
        super().after_step()
        self.reference.policy_has_moved = True
        if self.args.sync_ref_model and self.state.global_step % self.args.ref_model_sync_steps == 0:
            self.reference.blend()

    def save_state(self, checkpoint: Path) -> dict[str, Any]:
        state = super().save_state(checkpoint)
        return (
            state | {"reference": self.reference.save(checkpoint, self.args.should_save)}
            if self.uses_reference
            else state
        )

    def _open_reference(self) -> ReferenceScores:
        self.reference.begin()
        args = self.args
        is_fixed = self.rows_are_fixed and all(
            hasattr(data, "__len__") for data in (self.train_dataset, *self._eval_sets())
        )
        dtypes = sorted({str(parameter.dtype) for parameter in (self.ref_model or self.model).parameters()})
        precision = (args.device.type, self.accelerator.mixed_precision, args.tf32, self.is_deepspeed_enabled or dtypes)
        settings = self.encoder.media.identity() if self.encoder.media else ""
        key = f"{precision}{settings}" if is_fixed and not args.sync_ref_model else None
        self._scores = ReferenceScores(
            self.reference, self._runner_for, self.accelerator, key, self.reference_depends_on_step
        )
        return self._scores

    def _runner_for(self, model: Any) -> StepRunner:
        if model is self.model:
            return self._scoring_only(self.runner.engine)
        if self._second_runner is None or self._second_runner.engine.model is not model:
            self._second_runner = self._scoring_only(self.frozen_engine(model))
        return self._second_runner

    def _scoring_only(self, engine: Engine) -> StepRunner:
        request = Request(temperature=self.runner.request.temperature)
        return replace(self.runner, engine=engine, router_weight=0.0, request=request)

    def _eval_sets(self) -> list[Any]:
        data = self.eval_dataset
        return list(data.values()) if isinstance(data, dict) else [] if data is None else [data]

    def _evaluation_schedule(self, loader: Any) -> Schedule:
        return self._schedule(loader, len(loader), self.args.per_device_eval_batch_size)

    def _schedule(self, loader: Any, steps: int, batch_size: int) -> Schedule:
        return Schedule(loader, steps, batch_size, self.reference_step, self.reference_depends_on_step)
