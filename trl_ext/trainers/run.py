"""A trainer that keeps a run folder, and resumes from it exactly."""

from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel, Trainer, TrainerCallback

from trl_ext.errors import InputError
from trl_ext.runs import checkpoints
from trl_ext.runs.record import RunRecord, without_secrets


class RunTrainer(Trainer):
    """Subclasses add to the record through `describe_run`, and to checkpoints through `save_state`."""

    def __init__(self, *, callbacks: list[TrainerCallback] | None, **arguments: Any) -> None:
        self.record: RunRecord | None = None
        self._checkpoint_limit: int | None = None
        super().__init__(callbacks=[_Events(self), *(callbacks or [])], **arguments)

    def describe_run(self) -> dict[str, Any]:
        config = without_secrets(self.args.to_dict()) | {"save_total_limit": self._checkpoint_limit}
        return {"trainer": type(self).__name__, "model": self.model.name_or_path, "config": config}

    def before_training(self, checkpoint: Path | None, state: dict[str, Any]) -> None:
        """Called before a checkpoint's weights are loaded, with what `save_state` returned for it."""

    def begin_training(self) -> None:
        """Called once the model is wrapped and any checkpoint is loaded."""

    def after_step(self) -> None:
        """Called after each optimiser step, before any logging, evaluation or saving."""

    def save_state(self, checkpoint: Path) -> dict[str, Any]:
        """Called on all processes. Returns what must survive a restart, as JSON values."""
        return {}

    def train(self, resume_from_checkpoint: str | Path | bool | None = None, **options: Any) -> Any:
        request = self.args.resume_from_checkpoint if resume_from_checkpoint is None else resume_from_checkpoint
        checkpoint = checkpoints.find(request, Path(self.args.output_dir))
        state = checkpoints.read_state(checkpoint) if checkpoint else {}
        if state.get("weights_only"):
            raise InputError(f"{checkpoint} was saved with `save_only_model`, so it has no optimiser to resume.")
        if checkpoint is None and self.state.global_step == 0:
            checkpoints.refuse_if_any(Path(self.args.output_dir))
        self.before_training(checkpoint, state)
        # `Trainer` would delete old checkpoints before the new one is sealed.
        self._checkpoint_limit, self.args.save_total_limit = self.args.save_total_limit, None
        status = "failed"
        try:
            output = super().train(checkpoint and str(checkpoint), **options)
            status = "completed" if self.state.global_step >= self.state.max_steps else "stopped"
        except KeyboardInterrupt:
            status = "stopped"
            raise
        finally:
            self.args.save_total_limit = self._checkpoint_limit
            if self.record:
                self.record.set_status(status, self.state.global_step)
        return output

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        super().log(logs, start_time)
        if self.record:
            self.record.log(self.state.log_history[-1])

    def save_model(self, output_dir: str | None = None, *arguments: Any, **options: Any) -> None:
        with ExitStack() as stack:
            if output_dir and Path(output_dir) == self._checkpoint():
                if self.args.should_save:
                    checkpoints.unseal(self._checkpoint())  # it may be overwritten, after resuming an earlier one
                if isinstance(self.model, PreTrainedModel):
                    # `Trainer` loads a checkpoint by the names that weights have in memory, and passes over the others.
                    self.model.save_pretrained = partial(self.model.save_pretrained, save_original_format=False)
                    stack.callback(delattr, self.model, "save_pretrained")
            super().save_model(output_dir, *arguments, **options)

    def create_model_card(self, dataset_name: str | None = None, **options: Any) -> None:
        """Takes TRL's `dataset_name` as well."""
        super().create_model_card(**({"dataset": dataset_name} if dataset_name else {}) | options)

    def open_record(self) -> None:
        if self.args.should_save:
            self.record = RunRecord(
                Path(self.args.output_dir), self.describe_run(), self.state.log_history, self.state.global_step
            )
            self.record.set_status("running", self.state.global_step)

    def _checkpoint(self) -> Path:
        return Path(self.args.output_dir) / f"checkpoint-{self.state.global_step}"

    def _seal_checkpoint(self) -> None:
        checkpoint = self._checkpoint()
        state = self.save_state(checkpoint)
        self.accelerator.wait_for_everyone()
        if self.args.should_save:
            checkpoints.seal(checkpoint, {"weights_only": self.args.save_only_model, **state})
            checkpoints.rotate(checkpoint, self._checkpoint_limit, self.state.best_model_checkpoint)
        if self.record:
            self.record.set_status("running", self.state.global_step)


class _Events(TrainerCallback):
    def __init__(self, trainer: RunTrainer) -> None:
        self.trainer = trainer

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.trainer.open_record()
        self.trainer.begin_training()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.trainer.after_step()

    def on_save(self, *_: Any, **__: Any) -> None:
        self.trainer._seal_checkpoint()
