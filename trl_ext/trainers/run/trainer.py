"""Adapt `transformers.Trainer` to a `Run` and its `TrainingData`."""

from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar

import torch
from transformers import Trainer, TrainerCallback, TrainingArguments

from trl_ext.errors import InputError
from trl_ext.models import loading, stored
from trl_ext.patching import patched
from trl_ext.runs import checkpoints
from trl_ext.runs.folder import check_writable, keep_records_from_hub
from trl_ext.sequences import Example
from trl_ext.step.half.updates import keep_small_updates
from trl_ext.step.loader import Loader
from trl_ext.trainers.backends import loading_optimizer
from trl_ext.trainers.fusing import without_trainers_liger
from trl_ext.trainers.run.card import Card
from trl_ext.trainers.run.data import LEFT_OUT, TrainingData
from trl_ext.trainers.run.events import Events
from trl_ext.trainers.run.lifecycle import Run
from trl_ext.trainers.run.resuming import Resume
from trl_ext.trainers.run_config import RunConfig


class RunTrainer(Trainer):
    """Each override here hands one of `Trainer`'s jobs to `lifecycle` or to `training_data`, which hold the state."""

    config_class: ClassVar[type[RunConfig]]
    needs_train_dataset: ClassVar[bool] = True
    args: Any  # of `config_class`

    def __init__(
        self, model: Any, data: TrainingData, callbacks: list[TrainerCallback] | None = None, **arguments: Any
    ) -> None:
        self.training_data = data
        self.lifecycle = Run(self, data)
        self.name_in_record = type(self).__name__
        self._events = Events(self.lifecycle)
        self._card = self.lifecycle.add(Card(self.lifecycle))
        config = getattr(model, "config", None)
        use_cache = vars(config).get("use_cache", True) if config is not None else None
        super().__init__(
            model=model,
            args=data.args,
            train_dataset=data.train,
            eval_dataset=data.eval,
            callbacks=[self._events, self.lifecycle.rescue, *(callbacks or [])],
            **arguments,
        )
        self.neftune_noise_alpha = None  # `Trainer` would scale the noise by the size of a pack
        if config is not None:
            config.use_cache = use_cache  # `Trainer` turns it off, and would save it so

    @classmethod
    def checked_config(cls, args: TrainingArguments | None, model: Any, train_dataset: Any, eval_dataset: Any) -> Any:
        """The config as a `config_class`, after all the checks that need no model."""
        if args is None:
            args = cls.config_class(default_output_dir(model, cls.__name__.removesuffix("Trainer")))
        config = cls.config_class.adopt(args)
        if train_dataset is None and cls.needs_train_dataset:
            raise InputError("`train_dataset` is required.")
        if eval_dataset is not None and config.eval_split:
            raise InputError("Give either `eval_split` or an `eval_dataset`.")
        if eval_dataset is None and not config.eval_split and config.eval_strategy != "no":
            raise InputError("`eval_strategy` is set, but there is no `eval_dataset` or `eval_split`.")
        if config.should_save:
            check_writable(Path(config.output_dir))
        return config

    # The run

    def train(self, resume_from_checkpoint: Resume = None, *arguments: Any, **options: Any) -> Any:
        with self._events.owning_the_process(), self.lifecycle.session(resume_from_checkpoint) as checkpoint:
            evaluates_first = self.args.eval_on_start and not checkpoint  # a checkpoint's history has that line
            with patched(self.args, "eval_on_start", evaluates_first), without_trainers_liger():
                output = super().train(checkpoint and str(checkpoint), *arguments, **options)
        return output._replace(training_loss=output.metrics["train_loss"])

    def create_optimizer(self, *arguments: Any, **options: Any) -> Any:
        optimizer = super().create_optimizer(*arguments, **options)
        if not self.is_deepspeed_enabled:
            keep_small_updates(getattr(optimizer, "optimizer", optimizer))  # a second run finds it wrapped
        return optimizer

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        run = self.lifecycle
        if "loss" in logs:
            logs.update(run.metrics.take())
        if "train_runtime" in logs:  # or a run of fewer than `logging_steps` would never show its rewards
            logs.update(run.metrics.unlogged())
        if "train_samples_per_second" in logs and run.earlier_totals.steps:
            samples = self.set_initial_training_values(self.args, self.get_train_dataloader())[3]
            logs.update(run.totals(is_running=False).metrics(samples / run.max_steps))
        super().log(logs, start_time)
        if run.record:
            run.record.log(self.state.log_history[-1])

    def end(self) -> None:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            self.accelerator.wait_for_everyone()  # one that exits while the first is still saving can abort
        super().end()

    # Saving

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        write_as_usual = partial(super().save_model, output_dir, _internal_call)
        self.lifecycle.save_model(Path(output_dir or self.args.output_dir), write_as_usual)

    def create_model_card(
        self,
        model_name: str | None = None,
        dataset_name: str | list[str] | None = None,
        tags: str | list[str] | None = None,
        **options: Any,
    ) -> None:
        """Takes TRL's arguments, and those of transformers by name. Saving writes a card too."""
        self._card.create(model_name=model_name, dataset_name=dataset_name, tags=tags, **options)

    def push_to_hub(self, *arguments: Any, **options: Any) -> Any:
        if self.args.should_save:
            keep_records_from_hub(Path(self.args.output_dir))
        return super().push_to_hub(*arguments, **options)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        """The run pushes a checkpoint once it is sealed, since it cannot be resumed without that."""

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        with loading_optimizer(self.optimizer, self.accelerator):
            super()._load_optimizer_and_scheduler(checkpoint)

    def _load_best_model(self) -> None:
        best = Path(self.state.best_model_checkpoint)
        checkpoints.verify(best)
        self.lifecycle.kept_step = checkpoints.step_of(best)
        if stored.adapter_folder(best) == best or self.is_deepspeed_enabled or self.is_fsdp_enabled:
            super()._load_best_model()
        else:  # `Trainer` looks only for an adapter named `default`
            self.model.load_adapter(stored.adapter_folder(best), loading.active_adapter(self.model), is_trainable=True)
        self.lifecycle.files.check_loaded(best)

    # Data

    @property
    def train_dataset(self) -> Any:
        return self.training_data.train

    @train_dataset.setter
    def train_dataset(self, data: Any) -> None:
        self.training_data.train = data

    @property
    def eval_dataset(self) -> Any:
        return self.training_data.eval

    @eval_dataset.setter
    def eval_dataset(self, data: Any) -> None:
        self.training_data.eval = data

    def get_resumed_dataloader(self, dataloader: Loader, num_batches: int) -> Loader:
        return dataloader.skipping(num_batches)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Loader:
        return self.training_data.eval_loader(self._chosen(eval_dataset))

    def get_test_dataloader(self, test_dataset: Any) -> Loader:
        return self.get_eval_dataloader(test_dataset)

    def get_batch_samples(
        self, epoch_iterator: Iterator[list[Example]], num_batches: int, device: Any
    ) -> tuple[list[dict[str, Any]], None]:
        """Hand the whole step to its last micro-batch. The others only keep `Trainer`'s counters right."""
        if self.lifecycle.has_ended():  # with no batch, `Trainer` goes straight to saving
            return [], None
        batches = list(islice(epoch_iterator, num_batches))
        samples: list[dict[str, Any]] = [
            {"examples": [], "holds_step": False, "input_ids": torch.empty(0)} for _ in batches
        ]
        if samples:
            samples[-1] |= {"examples": [example for batch in batches for example in batch], "holds_step": True}
        return samples, None

    def evaluate(self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval") -> Any:
        chosen = self._chosen(eval_dataset)
        if isinstance(chosen, dict):  # `Trainer` comes back here with each of them
            return super().evaluate(eval_dataset, ignore_keys, metric_key_prefix)
        data = self.training_data.prepare_eval(chosen, metric_key_prefix)
        metrics = super().evaluate(data, ignore_keys, metric_key_prefix)
        if left_out := self.training_data.left_out_of(data):
            metrics[f"{metric_key_prefix}_{LEFT_OUT}"] = left_out
        if by_name := self.training_data.left_out():
            self.lifecycle.update_record(**{LEFT_OUT: by_name})
        return metrics

    def _chosen(self, dataset: Any) -> Any:
        if isinstance(dataset, str):
            return self.training_data.eval[dataset]
        return self.training_data.eval if dataset is None else dataset


def default_output_dir(model: Any, method: str) -> str:
    name = Path(model if isinstance(model, str | Path) else model.name_or_path or "").name
    return f"{name}-{method}".lstrip("-")
