"""Trainers that compare the policy with a reference model."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm
from transformers import TrainerCallback, TrainingArguments

from trl_ext.engine import Engine, Request
from trl_ext.errors import InputError
from trl_ext.models.loading import load_model
from trl_ext.models.reference import Reference
from trl_ext.options import needless, option
from trl_ext.sequences import Example
from trl_ext.step.batch import Step
from trl_ext.step.loader import FixedLoader
from trl_ext.step.reference_scores import ReferenceScores
from trl_ext.step.runner import StepRunner
from trl_ext.trainers.base import BaseTrainer
from trl_ext.trainers.config import BaseConfig, given_once
from trl_ext.trainers.setup import load_options


@dataclass
class ReferenceConfig(BaseConfig):
    ref_model_name_or_path: str | None = option(None, "The reference, if it is not the model as it was at the start.")
    sync_ref_model: bool = option(False, "Move the reference toward the policy at intervals (TR-DPO).")
    ref_model_mixup_alpha: float = option(0.6, "How far each sync moves the reference, from 0 to 1.")
    ref_model_sync_steps: int = option(512, "Steps between syncs.")
    precompute_ref_log_probs: bool = needless(False, "a frozen reference is always scored ahead, on a fixed data set")
    precompute_ref_batch_size: int | None = needless(None, "the reference is scored in the packs that training uses")

    def validate(self) -> None:
        super().validate()
        self.require("ref_model_mixup_alpha", 0 <= self.ref_model_mixup_alpha <= 1, "from 0 to 1")
        self.require(
            "ref_model_sync_steps", self.ref_model_sync_steps is None or self.ref_model_sync_steps > 0, "positive"
        )
        if self.sync_ref_model and self.precompute_ref_log_probs:
            raise InputError("`sync_ref_model` moves the reference, so `precompute_ref_log_probs` would be stale.")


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
        options = load_options(self.args, quantization_config)
        if isinstance(ref_model, str | Path):
            ref_model = load_model(str(ref_model), options)
        elif ref_model is not None and ref_model is model:
            ref_model = self.model  # to be refused, even if an adapter has been put around it
        if ref_model is not None and ref_model.config.get_text_config().vocab_size < len(self.encoder.tokenizer):
            raise InputError("`ref_model` has a smaller vocabulary than the tokenizer. They must share their tokens.")
        self.ref_model = ref_model
        self.reference = Reference(self.model, ref_model, options, self.args.sync_ref_model)
        self._scores: ReferenceScores | None = None
        self._second_runner: StepRunner | None = None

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
        return step

    @contextmanager
    def reference_model(self) -> Iterator[Any]:
        """A model with the reference's weights, on the device. All processes enter this together."""
        self.reference.begin()
        with self.reference.model() as model:
            yield self._runner_for(model).engine.model

    def before_training(self, checkpoint: Path | None, state: dict[str, Any]) -> None:
        super().before_training(checkpoint, state)
        if not self.uses_reference:
            return
        self.reference.begin()
        if checkpoint:
            self.reference.restore(checkpoint, state["reference"])
        scores = self._open_reference()
        # The checkpoint is about to replace the weights that any missing scores need.
        if scores.is_live or (checkpoint and any(scores.cached(step) is None for step, _ in self._fixed_steps())):
            self.reference.keep()
        self.reference.policy_has_moved |= checkpoint is not None

    def begin_training(self) -> None:
        super().begin_training()
        if self._scores is not None and not self._scores.is_live:
            steps = self._fixed_steps()
            total = sum(len(visits) for _, visits, _ in self._visits())
            quiet = self.args.disable_tqdm or not self.is_world_process_zero()
            for step, batch_size in tqdm(steps, "Scoring the reference", total, delay=1, disable=quiet):
                self._scores.logps(step, batch_size)
            self.reference.release()
            self._second_runner = self._second_runner if self.ref_model is not None else None

    def after_step(self) -> None:
        super().after_step()
        self.reference.policy_has_moved = True
        if self.args.sync_ref_model and self.state.global_step % self.args.ref_model_sync_steps == 0:
            self.reference.blend(self.args.ref_model_mixup_alpha)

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
        self._scores = ReferenceScores(self.reference, self._runner_for, self.accelerator, key)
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

    def _visits(self) -> Iterator[tuple[Any, list[list[int]], int]]:
        """For each data set, the batches that the run will score, and their size on one device."""
        args, loader = self.args, self.get_train_dataloader()
        assert isinstance(loader, FixedLoader)
        steps = self.set_initial_training_values(args, loader)[-1]
        yield (
            loader.dataset,
            loader.visits(steps, only_new=not self.reference_depends_on_step),
            args.per_device_train_batch_size,
        )
        for data in self._eval_sets():
            loader = self.get_eval_dataloader(data)
            assert isinstance(loader, FixedLoader)
            yield loader.dataset, loader.visits(len(loader)), args.per_device_eval_batch_size

    def _fixed_steps(self) -> Iterator[tuple[Step, int]]:
        for data, visits, batch_size in self._visits():
            for indices in visits:
                yield self.reference_step([data[index] for index in indices]), batch_size
