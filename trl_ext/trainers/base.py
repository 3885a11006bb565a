"""The trainer under every method: `transformers.Trainer`, with each step run through the engine."""

import math
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import torch
from accelerate.utils.memory import clear_device_cache
from torch import Tensor
from transformers import Trainer, TrainerCallback, TrainingArguments

from trl_ext.engine import Engine, Request, ScalarEngine
from trl_ext.errors import InputError, logger
from trl_ext.generation.local import LocalGenerator
from trl_ext.models import dropout
from trl_ext.models.loading import has_adapter
from trl_ext.sequences import END, Example, TokenSequence, sequences_of
from trl_ext.step.batch import Batch, Step
from trl_ext.step.finite import name_suspects, withhold_unless_finite
from trl_ext.step.half.updates import keep_small_updates
from trl_ext.step.loader import Loader
from trl_ext.step.metrics import Means
from trl_ext.step.recomputing import Recomputing
from trl_ext.step.runner import Coupling, StepRunner
from trl_ext.trainers import backends, fusing
from trl_ext.trainers.beginning import Beginning
from trl_ext.trainers.feeding import DataTrainer
from trl_ext.trainers.model_loader import ModelLoader
from trl_ext.trainers.precision import optimiser_class
from trl_ext.trainers.summary import describe_data, steps_to_plan

DROPOUT = "rates of dropout"
UNSUPPORTED_ARGUMENTS = {
    "data_collator": "Rows are packed, never collated. For loss on answers alone, see `assistant_only_loss`.",
    "compute_metrics": "Evaluation keeps no logits. `SFTTrainer` can score generated answers with `eval_score_func`.",
    "preprocess_logits_for_metrics": "Evaluation keeps no logits.",
    "compute_loss_func": "Training keeps no logits. Override `batch_loss`, which is given log-probabilities.",
}


class BaseTrainer(DataTrainer):
    """A method names its config and its kind of data, and gives `batch_loss` and `batch_metrics`."""

    engine_class: ClassVar[type[Engine]] = Engine
    coupling: Coupling = "example"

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
        **unsupported: Any,
    ) -> None:
        self._check_arguments(unsupported)
        self._take_config(args, model, train_dataset, eval_dataset)
        optimiser = optimiser_class(self.args, optimizers[0], optimizer_cls_and_kwargs)
        is_scalar = self.engine_class is ScalarEngine
        self.model_loader = ModelLoader(self.args, model, quantization_config, peft_config, is_scalar, optimiser)
        model, processing_class = self.model_loader.load_policy(processing_class)
        self.model = model
        train_dataset, eval_dataset = self._prepare_all(train_dataset, eval_dataset, processing_class)
        use_cache = vars(model.config).get("use_cache", True)
        super().__init__(
            model=model,
            args=self.args,
            train_dataset=train_dataset,
            eval_dataset=eval_dataset,
            processing_class=processing_class,
            callbacks=callbacks,
            optimizers=optimizers,
            optimizer_cls_and_kwargs=optimizer_cls_and_kwargs,
        )
        model.config.use_cache = use_cache  # `Trainer` turns it off, and would save it so
        backends.check_in_use(self.args, self.accelerator, has_adapter(model))
        fusing.stop_accelerate_compiling(self.accelerator)
        self.router_weight = self._router_weight()
        self._runner: StepRunner | None = None
        self.train_means, self.eval_means = Means(), Means()
        self._counts: Counter[str] = Counter()  # since the run began
        self.skipped_in_a_row = 0
        self.setup()
        self.model_loader.shard_policy(self.accelerator)
        # A rate that comes with a saved adapter is like a model's own: nobody has asked for it in this run.
        is_configured = peft_config is not None or self.model_loader.name is None
        self._choose_dropout(keeps_adapters=self.args.disable_dropout is None and is_configured)

    # What a method defines

    def setup(self) -> None:
        """Called at the end of the constructor, so that a method with state need not repeat its signature."""

    def batch_loss(self, batch: Batch) -> Tensor:
        """The summed loss of a batch. It is divided by `normaliser` of the whole step."""
        raise NotImplementedError

    def normaliser(self, step: Step) -> float:
        return len(step.examples)

    def batch_metrics(self, batch: Batch) -> dict[str, Tensor]:
        """Values to average, for a whole step."""
        return {"entropy": batch.scores.entropies, "mean_token_accuracy": batch.scores.is_top1}

    def loss_coupling(self) -> Coupling:
        """Override this where it depends on the config."""
        return self.coupling

    def request(self) -> Request:
        """What the loss needs from the engine besides log-probabilities."""
        return Request()

    def make_step(self, examples: list[Example], batch_size: int) -> Step:
        return Step(examples)

    # Training and evaluation

    @property
    def runner(self) -> StepRunner:
        """Built on first use and after each wrapping, since a sharded model cannot run any earlier."""
        if self._runner is None or not self._runner.engine.runs(self.model_wrapped):
            fusions = fusing.requested_fusions(self.model, self.args)
            engine = self.engine_class(
                self.model, self.model_wrapped, self.autocast_dtype, self.encoder.media, fusions=fusions
            )
            measure = partial(backends.spare_memory, self.model, engine.device, self.accelerator)
            self._runner = StepRunner(
                engine,
                self.accelerator,
                self.loss_coupling(),
                self.args.max_tokens_per_pack,
                self.router_weight,
                self.request(),
                may_lower_budget=not (self.args.max_tokens_per_pack or engine.is_wrapped),
                recomputing=Recomputing(
                    measure if self.args.checkpoints_as_needed else None, backends.is_zero3(self.accelerator)
                ),
            )
        return self._runner

    def frozen_engine(self, model: Any) -> Engine:
        """Only a model of the same kind takes this processor's output."""
        media = self.encoder.media if model.config.model_type == self.model.config.model_type else None
        return backends.frozen_engine(model, self.accelerator, self.autocast_dtype, media)

    def local_generator(self, max_rows: int) -> LocalGenerator:
        """A generator that samples from the model in this process, `max_rows` completions at a time."""
        return LocalGenerator(
            self.encoder.tokenizer,
            self.args.runtime,
            self.autocast_dtype,
            max_rows,
            self.encoder.media,
            max_tokens_per_pack=self.args.max_tokens_per_pack,
            attn_implementation=(self.args.model_init_kwargs or {}).get("attn_implementation"),
        )

    def create_optimizer(self, *arguments: Any, **options: Any) -> Any:
        optimizer = super().create_optimizer(*arguments, **options)
        if not self.is_deepspeed_enabled:
            keep_small_updates(getattr(optimizer, "optimizer", optimizer))  # a second run finds it wrapped
        return optimizer

    def training_step(self, model: Any, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Tensor:
        if not (inputs["examples"] or "step" in inputs):
            return torch.zeros((), device=self.args.device)
        model.train()
        if callable(getattr(self.optimizer, "train", None)):  # schedule-free optimisers
            self.optimizer.train()
        if self.args.torch_empty_cache_steps and self.state.global_step % self.args.torch_empty_cache_steps == 0:
            clear_device_cache()
        return self.backward(inputs.get("step") or self._counted_step(inputs["examples"]))

    def backward(self, step: Step) -> Tensor:
        """Leave a step's gradient in the model, note its metrics, and return its loss."""
        with dropout.switched_off(self._dropout):
            scores = self.runner.backward(step, self.args.per_device_train_batch_size, self._loss_share)
        if not step.examples:
            return torch.zeros((), device=self.args.device)
        batch = step.batch(scores)
        loss = self._loss_of(batch).to(self.args.device)
        if withhold_unless_finite(self.model_wrapped, self.accelerator, loss):
            self.skipped_in_a_row = 0
            self._measure(batch, loss, self.train_means, loss_weight=1)
        else:
            self._note_skipped(name_suspects(step, scores))
        if self.args.world_size > 1:
            self.train_means.add({"imbalance": torch.tensor(self.runner.imbalance)})
        return loss

    def _note_skipped(self, suspects: str) -> None:
        self._counts["skipped_steps"] += 1
        self.skipped_in_a_row += 1
        logger.warning(f"Skipped step {self.state.global_step + 1}, whose loss or gradient is not finite. {suspects}")
        if self.skipped_in_a_row >= self.args.max_skipped_steps:
            advice = "Check those rows, use bf16 or float32 for fp16, or train the checkpoint anew at a lower rate."
            self.stop(FloatingPointError(f"{self.skipped_in_a_row} steps in a row were not finite. {advice}"))

    def count(self, examples: list[Example]) -> None:
        self.count_tokens(sequences_of(examples), (example.source for example in examples))

    def count_tokens(self, sequences: Iterable[TokenSequence], sources: Iterable[str | None]) -> None:
        """`sources` has one for each row."""
        tokens = sum(len(sequence.tokens) - (sequence.tokens.item(-1) == END) for sequence in sequences)
        self._counts["num_tokens"] += tokens
        self._counts.update(f"rows/{source}" for source in sources if source)
        if self.args.include_num_input_tokens_seen != "no":
            self.state.num_input_tokens_seen += tokens

    def generator(self, *keys: int) -> torch.Generator:
        """Random numbers that depend on the seed, the step and `keys` alone, and so not on how the step is split."""
        return torch.Generator().manual_seed(hash((self.args.seed, self.state.global_step, *keys)))

    def _counted_step(self, examples: list[Example]) -> Step:
        self.check_same_rows(self.train_dataset, examples)
        self.count(examples)
        return self.make_step(examples, self.args.per_device_train_batch_size)

    def prediction_step(self, model: Any, inputs: list[Example], *_: Any, **__: Any) -> tuple[None, None, None]:
        if (step := self.evaluation_step(inputs)).examples:
            batch = step.batch(self.runner.score(step, self.args.per_device_eval_batch_size, stats=True))
            self._measure(batch, self._loss_of(batch), self.eval_means, loss_weight=self.normaliser(step))
        return None, None, None

    def evaluation_step(self, examples: list[Example]) -> Step:
        return self.make_step(examples, self.args.per_device_eval_batch_size)

    def evaluation_loop(
        self, dataloader: Loader, *arguments: Any, metric_key_prefix: str = "eval", **options: Any
    ) -> Any:
        self.eval_means = Means()
        output = super().evaluation_loop(dataloader, *arguments, metric_key_prefix=metric_key_prefix, **options)
        metrics = (
            self.eval_means.take()
            | {"num_tokens": self._counts["num_tokens"]}
            | self.extra_eval_metrics(dataloader.dataset)
        )
        output.metrics.update({f"{metric_key_prefix}_{name}": value for name, value in metrics.items()})
        return output._replace(num_samples=dataloader.dataset.summary.rows)

    def extra_eval_metrics(self, data: Any) -> dict[str, float]:
        return {}

    def _loss_share(self, batch: Batch) -> Tensor:
        return self.batch_loss(batch) / self.normaliser(batch.step)

    @torch.no_grad()
    def _loss_of(self, batch: Batch) -> Tensor:
        router_loss = batch.scores.router_loss
        return self._loss_share(batch) + (0 if router_loss is None else self.router_weight * router_loss)

    @torch.no_grad()
    def _measure(self, batch: Batch, loss: Tensor, means: Means, loss_weight: float) -> None:
        metrics = self.batch_metrics(batch)
        if batch.scores.router_loss is not None:
            metrics["aux_loss"] = batch.scores.router_loss
        means.add({"loss": loss}, loss_weight)
        means.add(metrics)
        for source in sorted({example.source for example in batch.examples if example.source}):
            part = batch.from_source(source)
            means.add({f"loss/{source}": self._loss_share(part)}, self.normaliser(part.step))

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            if self.skipped_in_a_row:  # `Trainer` has put 0 for it, if no step since the last line was sound
                logs["loss"] = math.nan
            logs.update(self.train_means.take(), **self._counts)
        super().log(logs, start_time)

    def floating_point_ops(self, inputs: dict[str, Any]) -> int:
        tokens = sum(len(sequence.tokens) for example in inputs["examples"] for sequence in example.sequences)
        return tokens and 6 * tokens * self.model.num_parameters(exclude_embeddings=True) // self.args.world_size

    # The run

    def _choose_dropout(self, keeps_adapters: bool) -> None:
        is_kept = self.args.disable_dropout is False
        self._dropout = [] if is_kept else dropout.dropout_rates(self.model, with_adapters=not keeps_adapters)
        if self._dropout:
            what = "The model's own dropout" if keeps_adapters else "Dropout"
            logger.info(f"{what} is off while training. Set `disable_dropout` to false to keep it.")

    def describe_objective(self) -> dict[str, Any]:
        off = {(id(holder), name) for holder, name, _ in self._dropout}
        rates = {rate for holder, name, rate in dropout.dropout_rates(self.model) if (id(holder), name) not in off}
        return super().describe_objective() | {DROPOUT: sorted(rates)}

    def adapt_to(self, state: dict[str, Any]) -> None:
        if DROPOUT not in state["objective"]:  # the first release switched an adapter's off too
            self._choose_dropout(keeps_adapters=False)
        self.model_loader.resume(state)

    def base_of_format_1(self) -> str:
        return self.model_loader.base_of_format_1()

    def before_training(self, checkpoint: Path | None, state: dict[str, Any]) -> None:
        super().before_training(checkpoint, state)
        has_trained = self.state.global_step > 0
        name = None if has_trained else self.model_loader.name
        beginning = Beginning(self.model, self.processing_class, self.args, name, self.model_loader.options)
        if checkpoint:
            self.origin = beginning.of_resumed_run(checkpoint, state.get("origin"), has_trained)
        else:
            self.origin = beginning.of_new_run()
        self._counts, self.train_means = Counter(state.get("counts", {})), Means(state.get("unlogged", {}))

    def note_step_state(self, undo: ExitStack) -> None:
        super().note_step_state(undo)
        undo.callback(setattr, self, "_counts", self._counts.copy())
        undo.callback(setattr, self, "train_means", Means(dict(self.train_means.totals)))

    def begin_training(self) -> None:
        is_reentrant = (vars(self.args)["activation_checkpointing_kwargs"] or {}).get("use_reentrant")
        if self.args.freeze_encoders and not is_reentrant:
            self.model.disable_input_require_grads()  # or the backward pass would go through them for nothing
        logger.info(self.describe_data())

    def describe_data(self) -> str:
        count = steps_to_plan(self.state.max_steps, self.args.rows_per_step)
        steps = [Step(examples) for examples in self.first_steps(count)]
        batch_size = self.args.per_device_train_batch_size
        return describe_data(self.train_dataset, steps, self.runner, batch_size, self.args.max_length)

    def save_state(self, checkpoint: Path) -> dict[str, Any]:
        state = {"counts": self._counts, "unlogged": self.train_means.totals}
        return super().save_state(checkpoint) | state | {"precision": self.model_loader.precision.state_dict()}

    # Checks

    def _check_arguments(self, unsupported: dict[str, Any]) -> None:
        for name, value in unsupported.items():
            if name not in UNSUPPORTED_ARGUMENTS:
                raise TypeError(f"{type(self).__name__} got an unexpected keyword argument '{name}'")
            if value is not None:
                raise InputError(f"`{name}` is not supported. {UNSUPPORTED_ARGUMENTS[name]}")
        if type(self).compute_loss is not Trainer.compute_loss:
            raise InputError("`compute_loss` is never called, as no logits are kept. Override `batch_loss` instead.")

    def _router_weight(self) -> float:
        config, weight = self.model.config.get_text_config(decoder=True), self.args.router_aux_loss_coef
        if not hasattr(config, "output_router_logits"):
            if weight:
                raise InputError("`router_aux_loss_coef` is set, but the model is no mixture of experts.")
            return 0.0
        return getattr(config, "router_aux_loss_coef", 0.0) if weight is None else weight
