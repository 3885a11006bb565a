"""The trainer under every method: `transformers.Trainer`, with each step taken by a `Learner`."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from statistics import fmean
from typing import Any, ClassVar

import torch
from accelerate.utils.memory import clear_device_cache
from torch import Tensor
from transformers import Trainer, TrainerCallback, TrainingArguments

from trl_ext.data.collation import Collator
from trl_ext.data.encoding import Encoder, EncodingOptions
from trl_ext.data.examples import Reader, is_log
from trl_ext.data.mixing import Mixture
from trl_ext.data.sources import Source, as_source
from trl_ext.data.table import Rows
from trl_ext.errors import InputError, logger
from trl_ext.patching import patched
from trl_ext.sequences import Example, sequences_of
from trl_ext.step.batch import Batch, Step
from trl_ext.step.loader import Loader
from trl_ext.step.runner import Coupling
from trl_ext.trainers.config import given_once
from trl_ext.trainers.learner.learner import Evaluated, Learner
from trl_ext.trainers.learner.policy import Policy
from trl_ext.trainers.learner.reference import ReferenceScorer, Sync, take_over_syncing
from trl_ext.trainers.losses.loss import Loss
from trl_ext.trainers.model_loader import ModelLoader
from trl_ext.trainers.plain.path import PlainPath
from trl_ext.trainers.plain.predictions import EvalBatches
from trl_ext.trainers.precision import optimiser_class
from trl_ext.trainers.run.data import DataSpec, TrainingData, encoding_for
from trl_ext.trainers.run.resuming import Resume
from trl_ext.trainers.run.trainer import RunTrainer
from trl_ext.trainers.steps import DataSteps, StepSource

# What a trainer takes if it `collates`.
FOR_BATCHES = ("data_collator", "compute_loss_func", "compute_metrics", "preprocess_logits_for_metrics")
NO_BATCHES = "`{}` is not supported, as this method has no padded batches. To change its loss, override `batch_loss`."
# Methods of `Trainer` and of TRL's trainers that people override, and whose work is done in another way here.
UNCALLED_METHODS = {
    **dict.fromkeys(
        ("_compute_loss", "_get_per_token_logps_and_entropies", "get_high_entropy_mask", "get_off_policy_mask"),
        "as a loss is a function of scores here. Override `batch_loss` instead",
    ),
    **dict.fromkeys(
        ("_get_train_sampler", "_get_eval_sampler", "_get_dataloader"),
        "as there is no `DataLoader`. Order the rows yourself, and set `train_sampling_strategy` to sequential",
    ),
    "_prepare_inputs": "as the engine is given no batch. Change the batch in a `data_collator` instead",
    "compute_ref_log_probs": "as the engine runs the reference. Pass another `ref_model` instead",
    "_prepare_dataset": "as rows are tokenised as they are read. Map the data set before you pass it",
    "_calculate_rewards": "as rewards are scored group by group. Wrap your reward functions instead",
    **dict.fromkeys(
        ("_generate", "_generate_single_turn", "_generate_and_score_completions"),
        "as a sampler generates. Pass a `rollout_func` instead",
    ),
}


class BaseTrainer(RunTrainer):
    """Has a `learner`, a `loss` and a source of `steps`. A method names its config and its task, and makes its loss."""

    task: ClassVar[str]  # the kind of rows that it reads
    encoder_class: ClassVar[type[Encoder]] = Encoder
    trains_a_classifier: ClassVar[bool] = False
    keeps_rows_in_memory: ClassVar[bool] = False
    collates: bool = False  # its rows can go through a collator and `compute_loss`
    holds_out_prompts = True  # as `DataSpec.holds_out_prompts`
    coupling: Coupling = "sequence"  # raise it if your `batch_loss` must see more at once than the method's own
    ref_model: Any = None

    def __init__(
        self,
        model: Any,
        args: TrainingArguments | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        optimizer_cls_and_kwargs: tuple[type[torch.optim.Optimizer], dict[str, Any]] | None = None,
        quantization_config: Any = None,
        peft_config: Any = None,
        **for_batches: Any,
    ) -> None:
        self._check_arguments(for_batches)
        self.args = self.checked_config(args, model, train_dataset, eval_dataset)
        self.collates = self.collates and not self.reader_for(self.args).keeps_lists  # batches hold pairs
        collator = for_batches.pop("data_collator", None)
        optimiser = optimiser_class(self.args, optimizers[0], optimizer_cls_and_kwargs)
        loader = ModelLoader(self.args, model, quantization_config, peft_config, self.trains_a_classifier, optimiser)
        self.model, processing_class = loader.load_policy(processing_class)

        method = type(self.args).__name__.removesuffix("Config").lower()
        self.model.add_model_tags(["trl-ext", "trl", method])
        if method == "reward":  # TRL's tag for these on the Hub
            self.model.add_model_tags("reward-trainer")

        options, in_memory = self.encoding_for(self.args, self.model.config), self.keeps_rows_in_memory
        if collator and not self.args.remove_unused_columns:  # it gets the rows' other columns too
            options, in_memory = replace(options, keep_fields=True), True
        self.encoder = self.encoder_class(processing_class, options)
        is_raw = self.takes_raw_rows(train_dataset, collator)
        spec = DataSpec(self.reader, self.encoder, self.prepare_source, in_memory, self.holds_out_prompts, is_raw)
        data = TrainingData(self.args, spec, self.model, model)
        data.load(train_dataset, eval_dataset)
        form = Collator(self.task, data.pad)
        super().__init__(
            self.model,
            data,
            callbacks,
            processing_class=processing_class,
            optimizers=optimizers,
            optimizer_cls_and_kwargs=optimizer_cls_and_kwargs,
            data_collator=collator or form,
            **for_batches,
        )
        self.plain = PlainPath(self, form)
        if self.collates:
            data.collate = self.plain.collation.collate
        self._metrics: dict[str, defaultdict[str, list[float]]] = {
            mode: defaultdict(list) for mode in ("train", "eval")
        }

        policy = Policy(self.lifecycle, loader)
        self.learner = Learner.around(policy)
        self.loss: Any = self.make_loss(policy)
        self._apply_coupling()
        self.steps: Any = self.make_steps()
        policy.finish_loading()
        self._add_reference()
        self.lifecycle.add(self.loss)
        self.lifecycle.add(self.steps)
        self.setup()
        self._check_hooks()

    # How a method reads its rows, as far as its config decides that. A dry run asks these, and loads no model.

    @classmethod
    def reader_for(cls, args: Any) -> Reader:
        return Reader(cls.task)

    @classmethod
    def encoding_for(cls, args: Any, model_config: Any) -> EncodingOptions:
        return encoding_for(model_config, args)

    # What the constructor's arguments add to that. These are first called when only `args` and `model` are set.

    def reader(self) -> Reader:
        return self.reader_for(self.args)

    def prepare_source(self, data: TrainingData, source: Source, is_training: bool) -> Any:
        return data.encode(source)

    def takes_raw_rows(self, dataset: Any, collator: Any) -> bool:
        """Whether the rows go to the collator as they are, without being checked or tokenised."""
        return False

    # What a method is made of

    def make_loss(self, policy: Policy) -> Loss:
        raise NotImplementedError

    def make_steps(self) -> StepSource:
        return DataSteps(self.learner, self.loss, lambda: self.plain.is_in_use)

    def reference_sync(self) -> Sync | None:
        args = self.args
        return Sync(args.ref_model_sync_steps, args.ref_model_mixup_alpha) if args.sync_ref_model else None

    def setup(self) -> None:
        """Called last in the constructor, so that a subclass need not repeat its signature."""

    # For a subclass to change the loss

    def batch_loss(self, batch: Batch) -> Tensor:
        """The summed loss of a batch. It is divided by `normaliser` of the whole step."""
        return self.loss(batch)

    def normaliser(self, step: Step) -> float:
        return self.loss.normaliser(step)

    def batch_metrics(self, batch: Batch) -> dict[str, Tensor]:
        """Values to average, for a whole step."""
        return self.loss.metrics(batch)

    def extra_eval_metrics(self, data: Any) -> dict[str, float]:
        return {}

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """The method's loss on one padded batch. Training calls this only if something needs the logits."""
        if not self.collates:
            raise InputError(NO_BATCHES.format("compute_loss"))
        loss, outputs = self.plain.compute_loss(model, inputs, num_items_in_batch)
        return (loss, outputs) if return_outputs else loss

    def overrides(self, name: str) -> bool:
        """Whether a subclass, or an assignment, has replaced this method."""
        return getattr(getattr(self, name), "__func__", None) is not getattr(BaseTrainer, name)

    # Training

    def train(self, resume_from_checkpoint: Resume = None, *arguments: Any, **options: Any) -> Any:
        if self.learner.loop.has_begun or self.train_dataset is None:
            raise InputError("`train()` needs a `train_dataset`, and cannot follow calls of `step()`.")
        self._check_hooks()
        take_over_syncing(self)
        return super().train(resume_from_checkpoint, *arguments, **options)

    @property
    def train_dataset(self) -> Any:
        return self.training_data.shown(self.training_data.train, self.reader_for(self.args).layout)

    @train_dataset.setter
    def train_dataset(self, data: Any) -> None:
        self.training_data.set_train(data)

    @property
    def eval_dataset(self) -> Any:
        return self.training_data.shown(self.training_data.eval, self.reader_for(self.args).layout)

    @eval_dataset.setter
    def eval_dataset(self, data: Any) -> None:
        self.training_data.eval = self.training_data.prepare_eval(data, name="eval_dataset")

    @property
    def aux_loss_enabled(self) -> bool:
        return bool(self.learner.policy.router_weight)

    def get_train_dataloader(self) -> Loader:
        return self.steps.loader()

    def get_batch_samples(
        self, epoch_iterator: Iterator[list[Example]], num_batches: int, device: Any
    ) -> tuple[list[dict[str, Any]], None]:
        if not self.lifecycle.has_ended():
            self.steps.before_step()
        return super().get_batch_samples(epoch_iterator, num_batches, device)

    def training_step(self, model: Any, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Tensor:
        if not inputs["holds_step"]:
            return torch.zeros((), device=self.args.device)
        self.lifecycle.enter_training_mode()
        if self.args.torch_empty_cache_steps and self.state.global_step % self.args.torch_empty_cache_steps == 0:
            clear_device_cache()
        examples = inputs["examples"]
        if self.plain.is_in_use:
            batches = self.plain.collation.own_batches(examples, self.args.per_device_train_batch_size)
            if (examples := self.plain.for_engine(batches)) is None:
                return self.plain.backward(batches)
        step = self.steps.training_step(examples)
        inputs["examples"] = step.examples  # for `floating_point_ops`, as an online method loads none
        return self.backward(step)

    def backward(self, step: Step) -> Tensor:
        """Leave a step's gradient in the model, note its metrics, and return its loss."""
        self._apply_coupling()
        result = self.learner.backward(step, self.loss.needs, self._loss_share)
        if not step.examples:
            return result.loss
        if self.learner.keep_if_finite(result.loss, [result.batch]):
            self._measure(result, loss_weight=1)
            self.steps.after_backward(result.batch)
        if self.args.world_size > 1:
            self.lifecycle.metrics.add({"imbalance": torch.tensor(self.learner.policy.runner.imbalance)})
        return result.loss

    def take_step(self, step: Step) -> dict[str, float]:
        """One optimiser step outside `train()`. Returns the line that is logged for it."""
        with self.learner.adding_gradient():
            self.learner.loop.begin_step()
            loss = self.backward(step)
        return self.learner.loop.end_step(loss)

    def floating_point_ops(self, inputs: dict[str, Any]) -> int:
        tokens = sum(len(sequence.tokens) for sequence in sequences_of(inputs["examples"]))
        return tokens and 6 * tokens * self.model.num_parameters(exclude_embeddings=True) // self.args.world_size

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        self.learner.loop.begin_if_resumed()
        super().save_model(output_dir, _internal_call)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """Adds what a subclass has put into `_metrics`, as TRL's trainers do."""
        mode, prefix = ("train", "") if "loss" in logs or "train_loss" in logs else ("eval", "eval_")
        logs.update({prefix + name: fmean(values) for name, values in self._metrics[mode].items() if values})
        self._metrics[mode].clear()
        super().log(logs, start_time)

    def end(self) -> None:
        self.learner.close()
        super().end()

    # Evaluation

    def evaluate(self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval") -> Any:
        self.learner.loop.begin_if_resumed()
        return super().evaluate(eval_dataset, ignore_keys, metric_key_prefix)

    def get_test_dataloader(self, test_dataset: Any) -> Loader:
        """Predictions are matched to rows by their place, so no row may be moved or left out."""
        data = self.training_data
        if not self.plain.is_possible:
            logger.warning("`predict` gives metrics alone for this model or method, and no logits.")
            return super().get_test_dataloader(test_dataset)
        if data.spec.is_raw or isinstance(test_dataset, Rows | Mixture):
            return data.eval_loader(data.prepare_eval(test_dataset, label="train"))
        source = as_source(test_dataset, "test_dataset")
        if is_log(source):
            raise InputError(
                f"`predict` goes row by row, and {source.name} is a log, whose calls are gathered by episode. "
                "Write them as rows with `trl-ext data convert`, or use `evaluate`."
            )
        with patched(self.args, "eval_packing", False):
            prepared = data.prepare(source, source.name)
        if not (source.is_stream or self.args.skip_bad_rows):
            kept = {prepared[index].row for index in range(len(prepared))}
            if missing := [row for row, _ in enumerate(source.rows(), 1) if row not in kept]:
                raise InputError(f"Row {missing[0]} of {source.name} would have no prediction. Mend it or remove it.")
        return data.eval_loader(prepared)

    def prediction_step(
        self, model: Any, inputs: Any, prediction_loss_only: bool = True, ignore_keys: Any = None
    ) -> tuple[Any, Any, Any]:
        if isinstance(inputs, list):  # of examples
            return self.evaluate_examples(inputs), None, None
        return self.plain.evaluate(inputs, wants_logits=not prediction_loss_only)

    def evaluate_examples(self, examples: list[Example]) -> Tensor | None:
        """Note the metrics of one evaluation batch, and return its loss."""
        self._apply_coupling()
        step = self.steps.evaluation_step(examples)
        if not step.examples:
            return None
        scores = self.learner.policy.score(step, self.loss.needs, self.args.per_device_eval_batch_size, stats=True)
        result = self.learner.evaluate(step.batch(scores), self._loss_share)
        self._measure(result, self.normaliser(step))
        return result.loss

    def evaluation_loop(
        self,
        dataloader: Loader,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: Any = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        wants_logits = not (self.args.prediction_loss_only if prediction_loss_only is None else prediction_loss_only)
        with ExitStack() as stack:
            means = stack.enter_context(self.lifecycle.metrics.evaluating())
            stack.enter_context(self.steps.evaluating(dataloader))
            batches: Any = dataloader
            if self.plain.is_possible and (wants_logits or self.plain.is_in_use or self.overrides("prediction_step")):
                batches = EvalBatches(dataloader, self.plain.collation)
                stack.enter_context(batches.serving(self))
            output = super().evaluation_loop(batches, description, not wants_logits, ignore_keys, metric_key_prefix)
        metrics = means.take() | {"num_tokens": self.lifecycle.metrics.counts["num_tokens"]}
        metrics |= self.extra_eval_metrics(dataloader.dataset)
        of_the_user = output.metrics.keys() - {f"{metric_key_prefix}_loss"}  # from `compute_metrics`
        named = {f"{metric_key_prefix}_{name}": value for name, value in metrics.items()}
        output.metrics.update({name: value for name, value in named.items() if name not in of_the_user})
        return output._replace(num_samples=dataloader.dataset.summary.rows)

    def _apply_coupling(self) -> None:
        """Before each pass, as `coupling` may be set on the trainer at any time."""
        self.loss.needs = self.loss.needs.coupled_at_least(self.coupling)

    def _loss_share(self, batch: Batch) -> Tensor:
        return self.batch_loss(self.loss.view(batch)) / self.normaliser(batch.step)

    def metrics_of(self, batch: Batch) -> dict[str, Tensor]:
        router_loss = batch.scores.router_loss
        return self.batch_metrics(self.loss.view(batch)) | ({} if router_loss is None else {"aux_loss": router_loss})

    @torch.no_grad()
    def _measure(self, result: Evaluated, loss_weight: float) -> None:
        batch, metrics = result.batch, self.lifecycle.metrics
        metrics.add({"loss": result.loss}, loss_weight)
        metrics.add(self.metrics_of(batch))
        for source in sorted({example.source for example in batch.examples if example.source}):
            part = batch.from_source(source)
            metrics.add({f"loss/{source}": self._loss_share(part)}, self.normaliser(part.step))

    def _add_reference(self) -> None:
        loss = self.loss
        if not loss.needs.reference:
            if self.ref_model is not None or getattr(self.args, "sync_ref_model", False):
                raise InputError("This loss has no reference model, so leave out `ref_model` and `sync_ref_model`.")
            return
        reference = ReferenceScorer(
            self.learner.policy,
            self.ref_model,
            loss.needs,
            self.reference_sync(),
            may_cache=self.steps.has_fixed_rows,
            by_step=loss.reference_depends_on_step,
        )
        self.learner.reference, self.ref_model = self.lifecycle.add(reference), reference.given

    def _check_hooks(self) -> None:
        self.plain.check()

    def _check_arguments(self, for_batches: dict[str, Any]) -> None:
        for name, value in for_batches.items():
            if name not in FOR_BATCHES:
                raise TypeError(f"{type(self).__name__} got an unexpected keyword argument '{name}'")
            if value is not None and not self.collates:
                raise InputError(NO_BATCHES.format(name))
        if self.overrides("compute_loss") and not self.collates:
            raise InputError(NO_BATCHES.format("compute_loss"))
        for name, advice in UNCALLED_METHODS.items():
            if getattr(type(self), name, None) is not getattr(Trainer, name, None):
                raise InputError(f"`{name}` is never called, {advice}.")


def choose_reference(given: Any, args: TrainingArguments | None) -> Any:
    """The constructor's `ref_model`, or the one that the config names."""
    if isinstance(given, TrainingArguments):
        raise InputError("The second argument is `ref_model`. Pass the config by name, as `args=`.")
    return given_once("ref_model", given, args, "ref_model_name_or_path")
