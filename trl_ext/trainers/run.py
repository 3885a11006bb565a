"""A trainer that keeps a run folder, stops in good order, and resumes exactly."""

import json
import signal
import time
import traceback
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback, TrainerControl

from trl_ext.data.collector import old_objects_unscanned
from trl_ext.errors import InputError, logger
from trl_ext.models import identity, weights
from trl_ext.models.loading import has_adapter
from trl_ext.redaction import redact, secrets_in_environment
from trl_ext.runs import checkpoints, folder
from trl_ext.runs.files import to_json
from trl_ext.runs.record import RunRecord, without_secrets
from trl_ext.runs.signals import StopRequest
from trl_ext.seeds import RandomState
from trl_ext.together import on_main
from trl_ext.trainers import backends, failing
from trl_ext.trainers.fusing import without_trainers_liger
from trl_ext.trainers.saving import SavingTrainer
from trl_ext.trainers.totals import Totals

BASE_WEIGHTS = "base weights"


class RunTrainer(SavingTrainer):
    """Subclasses add to the record through `describe_run`, and to checkpoints through `save_state`."""

    def __init__(self, *, callbacks: list[TrainerCallback] | None, **arguments: Any) -> None:
        self.record: RunRecord | None = None
        self._request = StopRequest()
        self._objective: dict[str, Any] = {}
        self._events, self._rescue = _Events(self), failing.Rescue(self)
        self._reason_to_stop: BaseException | None = None
        self._earlier_parts = Totals()
        self._first_weights: str | None = None
        self.warnings: list[str] = []
        super().__init__(callbacks=[self._events, self._rescue, *(callbacks or [])], **arguments)

    def describe_run(self) -> dict[str, Any]:
        config = without_secrets(self.args.to_dict()) | {"save_total_limit": self.checkpoint_limit}
        names = {"trainer": type(self).__name__, "model": self.model.name_or_path}
        return names | {
            "backend": backends.describe(self.accelerator),
            "max_steps": self.state.max_steps,
            "config": config,
            "origin": self.origin and self.origin.describe(Path(self.args.output_dir)),
            "warnings": self.warnings,
        }

    def describe_objective(self) -> dict[str, Any]:
        """What a resumed run must have in common with its checkpoint."""
        adapter = {}
        if has_adapter(self.model):
            adapter = {BASE_WEIGHTS: identity.of_base(self.model)} | weights.describe_adapter(self.model)
        return without_secrets(self.args.objective()) | {"has adapter": bool(adapter)} | adapter

    def adapt_to(self, state: dict[str, Any]) -> None:
        """Called first of all on resuming, with what `save_state` returned for the checkpoint."""

    def base_of_format_1(self) -> str:
        """The hash of an adapter's base, as such checkpoints have it."""
        return weights.fingerprint(self.model, weights.trainable_names(self.model))

    def before_training(self, checkpoint: Path | None, state: dict[str, Any]) -> None:
        """Called before a checkpoint's weights are loaded, with what `save_state` returned for it."""

    def begin_training(self) -> None:
        """Called once the model is wrapped and any checkpoint is loaded."""

    def after_step(self) -> None:
        """Called after each optimiser step, before any logging, evaluation or saving."""

    def save_state(self, checkpoint: Path) -> dict[str, Any]:
        return {
            "objective": self._objective,
            "origin": self.origin and self.origin.describe(checkpoint),
            "totals": vars(self._totals()),
            "first_weights": self._first_weights,
        }

    def note_step_state(self, undo: ExitStack) -> None:
        """Called between steps. Add to `undo` what would put back all that a failed step can leave half changed."""
        undo.callback(RandomState(self.args.device).restore)

    def warn_in_record(self, text: str) -> None:
        """For what a user must know about the result. It is logged, and stands in `run.json`."""
        logger.warning(text)
        self.warnings.append(text)
        if self.record:
            self.record.update(warnings=self.warnings)

    def stop(self, reason: BaseException) -> None:
        """Save, and then have `train` raise this. All processes call it together."""
        self._reason_to_stop = self._reason_to_stop or reason
        self.control.should_training_stop = True
        self.control.should_save = self.state.global_step != self.saved_step

    def has_ended(self) -> bool:
        """Resumed from its last step, `Trainer` would take one more."""
        self.control.should_training_stop |= 0 < self.state.max_steps <= self.state.global_step
        return self.control.should_training_stop

    def train(self, resume_from_checkpoint: str | Path | bool | None = None, **options: Any) -> Any:
        request = self.args.resume_from_checkpoint if resume_from_checkpoint is None else resume_from_checkpoint
        status, self._reason_to_stop, self.kept_step, self.warnings = "failed", None, None, []
        with ExitStack() as stack:
            checkpoint = self._take_folder(request, stack)
            state = self._read_checkpoint(checkpoint) if checkpoint else {}
            if checkpoint:
                self.adapt_to(state)
            self._objective = json.loads(to_json(self.describe_objective()))
            if checkpoint:
                self._check_objective(checkpoint, state["objective"])
            self.before_training(checkpoint, state)
            self._resumed_from, self._first_weights = checkpoint, state.get("first_weights")
            self._earlier_parts = Totals(**state.get("totals", {}))
            if checkpoint and self.args.should_save:
                folder.set_aside_later(Path(self.args.output_dir), checkpoint)
            if checkpoint and self.args.eval_on_start:  # its line is in the history already
                self.args.eval_on_start = False
                stack.callback(setattr, self.args, "eval_on_start", True)
            try:
                with self.checkpointing(), without_trainers_liger(), self._rescue.saving_on_failure():
                    output = super().train(checkpoint and str(checkpoint), **options)
                output = output._replace(training_loss=output.metrics["train_loss"])
                self._raise_reason_to_stop()
                status = "completed" if self.state.global_step >= self.state.max_steps else "stopped"
                self._report_result()
            except KeyboardInterrupt:
                status = "stopped"
                raise
            except Exception:
                with suppress(OSError):
                    if self.record:
                        self.record.update(error=redact(traceback.format_exc(), secrets_in_environment()))
                raise
            finally:
                self._events.while_training.close()
                with suppress(*[OSError] * (status == "failed")):  # a full disk must not hide the first error
                    self._set_status(status)
                if self._reason_to_stop:
                    self.accelerator.wait_for_everyone()
        return output

    def save_model(self, output_dir: str | None = None, *arguments: Any, **options: Any) -> None:
        super().save_model(output_dir, *arguments, **options)
        if self.record and Path(output_dir or self.args.output_dir) == self.record.folder:
            step = self.state.global_step
            self.record.update(model_step=self.kept_step or step, saved_at_step=step)

    def end(self) -> None:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            self.accelerator.wait_for_everyone()  # one that exits while the first is still saving can abort
        super().end()

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "train_runtime" in logs and self._earlier_parts.steps:
            samples = self.set_initial_training_values(self.args, self.get_train_dataloader())[3]
            logs.update(self._totals(is_running=False).metrics(samples / self.state.max_steps))
        super().log(logs, start_time)
        if self.record:
            self.record.log(self.state.log_history[-1])

    def open_record(self) -> None:
        if self.args.should_save:
            self.record = RunRecord(
                Path(self.args.output_dir), self.describe_run(), self.state.log_history, self.state.global_step
            )
        self._set_status("running")

    def _begin(self) -> None:
        self.saved_step, self._began = self.state.global_step, time.monotonic()
        if self._resumed_from and self.origin:
            self.check_outputs(self._resumed_from)
        if not self._resumed_from:
            self._first_weights = identity.of_last_trainable(self.model)
        self.open_record()
        if self._resumed_from and not self._earlier_parts.steps:
            self.warn_in_record(f"`train_loss` and the times cover only the steps after {self.state.global_step}.")

    def _totals(self, is_running: bool = True) -> Totals:
        steps = self.state.global_step - self._initial_global_step
        unlogged = self._tr_loss.item() if is_running else 0.0  # at the end, `Trainer` has added it
        return self._earlier_parts.plus(steps, self._total_loss_scalar + unlogged, time.monotonic() - self._began)

    def _report_result(self) -> None:
        step, planned = self.state.global_step, self.state.max_steps
        if step < planned:
            self.warn_in_record(f"The run stopped early, after {step} of its {planned} steps.")
        if self._first_weights == identity.of_last_trainable(self.model):
            self.warn_in_record("The run learnt nothing: no step had both a gradient and a learning rate.")
        if self.record and self.kept_step:
            self.record.update(kept_step=self.kept_step)

    def _set_status(self, status: str) -> None:
        if self.record:
            self.record.set_status(status, self.state.global_step)

    def _take_folder(self, request: Any, stack: ExitStack) -> Path | None:
        """The first process decides, so that all resume from the same checkpoint or all fail."""
        run = Path(self.args.output_dir)

        def decide() -> Path | None:
            stack.enter_context(folder.locked(run))
            checkpoint = checkpoints.find(request, run)
            if checkpoint is None or checkpoint.parent.resolve() != run.resolve():
                folder.clear_for_new_run(run)
            return checkpoint

        return on_main(self.args.runtime, decide)

    def _read_checkpoint(self, checkpoint: Path) -> dict[str, Any]:
        state = checkpoints.read_state(checkpoint)
        if state.get("weights_only"):
            raise InputError(f"{checkpoint} was saved with `save_only_model`, so it has no optimiser to resume.")
        return state

    def _check_objective(self, checkpoint: Path, then: dict[str, Any]) -> None:
        now = self._objective
        if BASE_WEIGHTS in then and BASE_WEIGHTS in now and identity.is_of_format_1(then[BASE_WEIGHTS]):
            now = now | {BASE_WEIGHTS: self.base_of_format_1()}
        # Options that only one side knows came or went with a release.
        if changed := [name for name in now if then.get(name, now[name]) != now[name]]:
            changed = changed[:1] if "method" in changed else changed
            differences = "; ".join(f"`{name}` was {then[name]!r} and is {now[name]!r}" for name in changed)
            raise InputError(
                f"{checkpoint} was trained with another objective: {differences}. "
                "Restore that, or start a new run with the checkpoint as the model."
            )

    def _heed_signals(self) -> None:
        number = self._request.signal
        if self.args.world_size > 1:  # a signal may reach one process only, or each in another step
            number = int(self.accelerator.gather(torch.tensor([number], device=self.args.device)).max())
        if number and self.state.global_step < self.state.max_steps and not self._reason_to_stop:
            logger.info("Saving, and then stopping.")
            self.stop(KeyboardInterrupt(f"Stopped by {signal.Signals(number).name}."))

    def _raise_reason_to_stop(self) -> None:
        if reason := self._reason_to_stop:
            step = self.state.global_step
            advice = f" Step {step} is saved." if 0 < step == self.saved_step else ""
            advice += " Go on from it with `resume_from_checkpoint`." * bool(advice and not self.args.save_only_model)
            raise type(reason)(f"{reason}{advice}") from reason.__cause__


class _Events(TrainerCallback):
    def __init__(self, trainer: RunTrainer) -> None:
        self.trainer = trainer
        self.while_training = ExitStack()
        self._owes_save = False

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.trainer._begin()
        self.while_training.enter_context(old_objects_unscanned())
        self.trainer.begin_training()
        self.while_training.callback(self.trainer._request.close)
        self.trainer._request.listen()

    def on_step_end(self, args: Any, state: Any, control: TrainerControl, **_: Any) -> None:
        self.trainer.after_step()
        self.trainer._heed_signals()
        ends_epoch = control.should_training_stop or float(state.epoch).is_integer()
        if ends_epoch and "epoch" in (args.eval_strategy, args.logging_strategy):  # those lines belong in it
            self._owes_save, control.should_save = control.should_save, False

    def on_evaluate(self, *_: Any, **__: Any) -> None:
        if self.trainer.is_in_train:
            self.trainer._heed_signals()

    def on_epoch_end(self, args: Any, state: Any, control: TrainerControl, **_: Any) -> None:
        """`Trainer` also ends an epoch when it stops in the middle of one."""
        control.should_save, self._owes_save = control.should_save or self._owes_save, False
        if reason := self.trainer._reason_to_stop:
            control.should_save = True
            if not float(state.epoch).is_integer():  # or the resumed run would have lines that an unbroken one lacks
                control.should_log = control.should_evaluate = False
            if args.save_strategy == "best" or isinstance(reason, OSError):  # it could call off the save
                control.should_evaluate = False
        control.should_save &= state.global_step != self.trainer.saved_step  # writing it again would unseal it

    def on_save(self, *_: Any, **__: Any) -> None:
        self.trainer.seal_checkpoint()
        self.trainer._set_status("running")
