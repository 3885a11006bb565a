"""Optimiser steps for users who own the training loop."""

import sys
from contextlib import ExitStack
from typing import Any

from transformers import get_scheduler

from trl_ext.errors import InputError, logger
from trl_ext.step.batch import Step
from trl_ext.trainers.base import BaseTrainer


class SteppedTrainer(BaseTrainer):
    """Takes steps outside `train()`. They are logged, and the user saves and evaluates."""

    needs_train_dataset = False
    optimizer: Any
    lr_scheduler: Any
    _is_stepping = False

    def train(self, *arguments: Any, **options: Any) -> Any:
        if self._is_stepping or self.train_dataset is None:
            raise InputError("`train()` needs a `train_dataset`, and cannot follow calls of `step()`.")
        return super().train(*arguments, **options)

    def start_stepping(self) -> None:
        if self._is_stepping:
            return
        args = self.args
        if self.is_deepspeed_enabled or self.state.global_step or args.resume_from_checkpoint:
            raise InputError("`step()` cannot run under DeepSpeed, follow `train()` or resume from a checkpoint.")
        if args.activation_checkpointing:
            options = dict(args.activation_checkpointing_kwargs or {})
            layers = {name: options.pop(name) for name in ("every_n_layers", "offload") if name in options}
            self.model.activation_checkpointing_enable(activation_checkpointing_kwargs=options or None, **layers)
        with ExitStack() as stack:
            self._take_folder(None, stack)
        self.before_training(None, {})
        self.create_optimizer()
        self.model_wrapped, self.optimizer = self.accelerator.prepare(self.model, self.optimizer)
        if args.max_steps < 0 and self.lr_scheduler is None:
            if 0 < args.warmup_steps < 1:
                raise InputError("`warmup_steps` is a share of the run, so set `max_steps`.")
            if not args.lr_scheduler_type.value.startswith("constant"):
                logger.info("The learning rate will not decay, since `max_steps` is not set.")
            self.lr_scheduler = get_scheduler("constant_with_warmup", self.optimizer, int(args.warmup_steps))
        self.state.max_steps = args.max_steps if args.max_steps > 0 else sys.maxsize
        self.create_scheduler(self.state.max_steps)
        self.state.epoch, self._is_stepping = 0, True
        self.open_record()

    def take_step(self, step: Step) -> dict[str, float]:
        """Call `start_stepping` before making the step. Returns what was logged."""
        if self.state.global_step >= self.state.max_steps:
            raise InputError(f"All `max_steps` ({self.state.max_steps}) have been taken. Raise it, or leave it out.")
        self.model_wrapped.train()
        logs = {"loss": self.backward(step).item(), "learning_rate": self.lr_scheduler.get_last_lr()[0]}
        most = self.args.max_grad_norm or float("inf")
        logs["grad_norm"] = self.accelerator.clip_grad_norm_(self.model.parameters(), most).item()
        self.optimizer.step()
        if not self.accelerator.optimizer_step_was_skipped:
            self.lr_scheduler.step()
        self.model.zero_grad()
        self.state.global_step += 1
        self.after_step()
        self.log(logs)
        if self._reason_to_stop:
            reason, self._reason_to_stop = self._reason_to_stop, None
            raise reason
        return self.state.log_history[-1]
