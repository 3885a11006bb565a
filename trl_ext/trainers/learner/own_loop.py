"""Take optimiser steps for a loop of the user's, with all that `Trainer.train` does around them."""

import atexit
import sys
import time
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
from torch import Tensor
from transformers import PrinterCallback, SchedulerType
from transformers.trainer import DEFAULT_PROGRESS_CALLBACK
from transformers.trainer_utils import align_special_tokens

from trl_ext.errors import InputError, logger
from trl_ext.patching import patched
from trl_ext.together import on_main
from trl_ext.trainers.run.lifecycle import OPEN_ENDED, Run
from trl_ext.trainers.run.resuming import Resume

_LOOPS: "weakref.WeakValueDictionary[Path, OwnLoop]" = weakref.WeakValueDictionary()  # by their folders


class OwnLoop:
    """It has the same run folder, callbacks, checkpoints and back ends as `train`. All processes call it together."""

    def __init__(self, run: Run) -> None:
        self.run, self._trainer, self._args = run, run.trainer, run.args
        self.has_begun = False
        self._session: ExitStack | None = None  # from `begin` to `close`
        self._is_in_step = False
        self._start_time = 0.0

    def begin(self, resume: Resume = None) -> None:
        """Claim the run folder, wrap the model and make the optimiser. Only the first call does anything."""
        if self.has_begun:
            return
        self._check_options()
        folder = Path(self._args.output_dir).resolve()
        earlier = _LOOPS.get(folder)
        if earlier and earlier._session:  # as when a notebook's cell is run again
            logger.info(f"Closing this process's earlier loop in {folder}.")
            earlier.close()
        with ExitStack() as session:
            checkpoint = session.enter_context(self.run.session(resume))
            self.has_begun = True
            self._prepare(str(checkpoint) if checkpoint else None)
            self._session = session.pop_all()
        _LOOPS[folder] = self
        atexit.register(_record_at_exit, weakref.ref(self))

    def begin_if_resumed(self) -> None:
        """Call this before the weights are read, which are the checkpoint's only once the loop has begun."""
        if self._args.resume_from_checkpoint and self.run.data.train is None:
            self.begin()

    def begin_step(self) -> None:
        """Call this before each backward pass."""
        self.begin()
        run = self.run
        if run.step >= run.max_steps:
            raise InputError(f"All `max_steps` ({run.max_steps}) have been taken. Raise it, or leave it out.")
        if self._session is None or run.has_ended():
            raise InputError(f"The run has ended, after {run.step} steps. To go on, resume it from a checkpoint.")
        if not self._is_in_step:
            self._is_in_step = True
            self._emit("on_step_begin")
        run.enter_training_mode()

    def end_step(self, loss: Tensor, learning_rate: float | None = None) -> dict[str, float]:
        """Apply the gradient that waits in the model. Returns the line that was logged."""
        trainer, model = self._trainer, self._trainer.model_wrapped
        if loss.isfinite():
            trainer._tr_loss += loss
        norm = trainer._clip_grad_norm(model) if self._args.max_grad_norm > 0 else None
        norm = trainer._get_grad_norm(model, grad_norm=norm)
        self._emit("on_pre_optimizer_step")
        with self.at_rate(learning_rate):
            trainer.optimizer.step()
        self._emit("on_optimizer_step")
        rate = trainer._get_learning_rate() if learning_rate is None else learning_rate
        if not trainer.accelerator.optimizer_step_was_skipped:
            trainer.lr_scheduler.step()
        model.zero_grad()
        trainer.state.global_step += 1
        self._is_in_step = False
        self._emit("on_step_end")
        trainer.control.should_log, line = True, len(trainer.state.log_history)
        self._log_save_evaluate(norm, rate)
        if self.run.reason_to_stop:
            self.close()  # which raises it
        elif self.run.step == self.run.max_steps:
            self.run.record_as_ended()
        return trainer.state.log_history[line]

    @contextmanager
    def at_rate(self, learning_rate: float | None) -> Iterator[None]:
        """In this context the optimiser has the given rate, if any, in place of the schedule's."""
        groups = [] if learning_rate is None else self._trainer.optimizer.param_groups
        scheduled = [group["lr"] for group in groups]
        for group in groups:
            group["lr"] = learning_rate
        try:
            yield
        finally:
            for group, rate in zip(groups, scheduled, strict=True):
                if group["lr"] == learning_rate:  # DeepSpeed's own scheduler may have set the next one
                    group["lr"] = rate

    def save(self) -> Path:
        run = self.run
        if self._session is None or not run.step:
            raise InputError("A checkpoint needs a run that has taken a step, and is not closed. Use `save_model`.")
        is_saved = run.checkpointer.is_up_to_date and on_main(self._args.runtime, run.checkpointer.path.is_dir)
        if not is_saved:
            self._trainer.control.should_save = True
            self._log_save_evaluate()
        return run.checkpointer.path

    def close(self, error: BaseException | None = None) -> None:
        """End the run. If `error` is what ends it, the last whole step is saved first."""
        session, self._session = self._session, None
        if session is None:
            return
        if error is not None:
            session.__exit__(type(error), error, error.__traceback__)
            return
        with session:
            totals = self.run.totals()
            if totals.steps:
                self._trainer.log(totals.metrics(samples_per_step=None))
            self._emit("on_train_end")
            self._trainer._finish_current_push()

    def _check_options(self) -> None:
        args, trainer = self._args, self._trainer
        if trainer.is_in_train or trainer.state.global_step:
            raise InputError("A loop of your own cannot follow `train()`. Make a new trainer.")
        needs_train = {
            **{name: getattr(args, name) == "epoch" for name in ("save_strategy", "eval_strategy", "logging_strategy")},
            **{name: getattr(args, name) for name in ("load_best_model_at_end", "eval_on_start")},
            "lr_scheduler_type": args.lr_scheduler_type.value in ("reduce_lr_on_plateau", "greedy"),
        }
        for name, is_set in needs_train.items():
            if is_set:
                raise InputError(f"`{name}={args.to_dict()[name]!r}` needs `train()`, and this loop is your own.")
        for name in ("warmup_steps", "save_steps", "eval_steps"):
            if args.max_steps < 0 and 0 < (getattr(args, name) or 0) < 1:
                raise InputError(f"`{name}` is a share of the run, so set `max_steps`.")

    def _prepare(self, checkpoint: str | None) -> None:
        """What `Trainer.train` does before its first step."""
        trainer, args = self._trainer, self._args
        if args.activation_checkpointing:
            options = dict(args.activation_checkpointing_kwargs or {})
            layers = {name: options.pop(name) for name in ("every_n_layers", "offload") if name in options}
            trainer.model.activation_checkpointing_enable(activation_checkpointing_kwargs=options or None, **layers)
        align_special_tokens(trainer.model, trainer.processing_class)
        if checkpoint and not (trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled):
            trainer._load_from_checkpoint(checkpoint)
        max_steps, schedule = args.max_steps, args.lr_scheduler_type
        if max_steps < 0:
            max_steps = OPEN_ENDED
            if trainer.pop_callback(DEFAULT_PROGRESS_CALLBACK):  # its bar would need an end
                trainer.add_callback(PrinterCallback)
            if trainer.lr_scheduler is None and not schedule.value.startswith("constant"):
                logger.info("The learning rate will not decay, since `max_steps` is not set.")
                schedule = SchedulerType.CONSTANT_WITH_WARMUP
        trainer._init_training_state(max_steps, max_steps, 1, checkpoint, None)
        with patched(args, "lr_scheduler_type", schedule):
            trainer._prepare_for_training(max_steps, None, checkpoint)
        trainer._load_rng_state(checkpoint)
        trainer.state.epoch, self._start_time = 0, time.time()
        trainer._initial_num_input_tokens_seen = trainer.state.num_input_tokens_seen
        trainer._initial_global_step = trainer._globalstep_last_logged = trainer.state.global_step
        trainer._tr_loss, trainer._total_loss_scalar = torch.zeros((), device=args.device), 0.0
        trainer.model_wrapped.zero_grad()
        self._emit("on_train_begin")

    def _log_save_evaluate(self, norm: Tensor | float | None = None, rate: float | None = None) -> None:
        """Whichever of the three the trainer's `control` asks for."""
        trainer = self._trainer
        with patched(trainer, "is_in_train", True):
            trainer._maybe_log_save_evaluate(
                trainer._tr_loss, norm, trainer.model_wrapped, None, 0, None, self._start_time, learning_rate=rate
            )

    def _emit(self, event: str) -> None:
        trainer = self._trainer
        trainer.control = getattr(trainer.callback_handler, event)(self._args, trainer.state, trainer.control)


def _record_at_exit(reference: weakref.ref[OwnLoop]) -> None:
    """For a script that never closes its loop. It is too late to save, since the other processes may be gone."""
    loop = reference()
    if loop is None or loop._session is None or not Path(loop.run.args.output_dir).is_dir():
        return
    is_interactive = hasattr(sys, "ps1")  # where the last error need not have ended anything
    error = None if is_interactive else getattr(sys, "last_value", None)
    if error is None:
        loop.run.record_as_ended()
    else:
        loop.run.record_failure(error)
    loop.run.record = None
