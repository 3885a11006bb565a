"""A run from its start to its end: it keeps a record, stops in good order, and resumes exactly."""

import json
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import torch
from transformers import Trainer

from trl_ext.errors import logger
from trl_ext.models import identity
from trl_ext.patching import patched
from trl_ext.redaction import redact, secrets_in_environment
from trl_ext.runs import folder
from trl_ext.runs.files import to_json
from trl_ext.runs.record import RunRecord, without_secrets
from trl_ext.seeds import RandomState
from trl_ext.sequences import END, TokenSequence
from trl_ext.trainers import backends
from trl_ext.trainers.run import resuming
from trl_ext.trainers.run.checkpointing import Checkpointer
from trl_ext.trainers.run.data import TrainingData
from trl_ext.trainers.run.files import ModelFiles
from trl_ext.trainers.run.metrics import Metrics
from trl_ext.trainers.run.rescue import Rescue
from trl_ext.trainers.run.resuming import PINNED, Resume
from trl_ext.trainers.run.stateful import State, Stateful
from trl_ext.trainers.run.totals import Totals

Part = TypeVar("Part", bound=Stateful)

OPEN_ENDED = 2**53  # the `max_steps` of a loop that has no plan


class Run:
    """Drives the `Stateful` parts of a run, and lets them reach its step, its metrics and its record.

    All processes call each method together.
    """

    def __init__(self, trainer: Trainer, data: TrainingData) -> None:
        self.trainer, self.data = trainer, data
        self.args: Any = data.args  # the method's own config
        self.metrics = Metrics()
        self.parts: list[Stateful] = [data, self.metrics]
        self.files = ModelFiles()  # the owner of the model replaces it
        self.checkpointer = Checkpointer(trainer)
        self.rescue = Rescue(self)
        self.record: RunRecord | None = None  # on the main process, once the run has begun
        self.pinned: State = {}
        self.warnings: list[str] = []
        self.reason_to_stop: BaseException | None = None
        self.kept_step: int | None = None  # of the checkpoint that `load_best_model_at_end` has loaded
        self.earlier_totals = Totals()  # from before it was resumed
        self._resumed_from: Path | None = None
        self._first_weights: str | None = None  # a hash, to tell at the end whether any weight has changed
        self._began = 0.0

    # What the parts use

    @property
    def step(self) -> int:
        """How many optimiser steps have been taken."""
        return self.trainer.state.global_step

    @property
    def max_steps(self) -> int:
        return self.trainer.state.max_steps

    def add(self, part: Part) -> Part:
        self.parts.append(part)
        return part

    def count_tokens(self, sequences: Iterable[TokenSequence], sources: Iterable[str | None]) -> None:
        """`sources` has, for each row, the name of its source in a mixture."""
        tokens = sum(len(sequence.tokens) - (sequence.tokens.item(-1) == END) for sequence in sequences)
        self.count_tokens_and_rows(tokens, sources)

    def count_tokens_and_rows(self, tokens: int, sources: Iterable[str | None]) -> None:
        self.metrics.counts["num_tokens"] += tokens
        self.metrics.counts.update(f"rows/{source}" for source in sources if source)
        if self.args.include_num_input_tokens_seen != "no":
            self.trainer.state.num_input_tokens_seen += tokens

    def random_generator(self, *keys: int) -> torch.Generator:
        """Random numbers that depend on the seed, the step and `keys` alone, and so not on how the step is split."""
        # Python's hash of integers is the same in every process. Stored runs go on with these very draws.
        return torch.Generator().manual_seed(hash((self.args.seed, self.step, *keys)))

    def warn(self, text: str) -> None:
        """For what a user must know about the result. It is logged, and stands in `run.json`."""
        logger.warning(text)
        self.warnings.append(text)
        self.update_record(warnings=self.warnings)

    def stop(self, reason: BaseException) -> None:
        """Have the run save, and then raise `reason`."""
        self.reason_to_stop = self.reason_to_stop or reason
        self.trainer.control.should_training_stop = True
        self.trainer.control.should_save = not self.checkpointer.is_up_to_date

    def has_ended(self) -> bool:
        control = self.trainer.control
        if 0 < self.max_steps <= self.step:  # resumed from its last step, `Trainer` would take one more
            control.should_training_stop = True
        return control.should_training_stop

    def enter_training_mode(self) -> None:
        self.trainer.model_wrapped.train()
        if callable(getattr(self.trainer.optimizer, "train", None)):  # schedule-free optimisers
            self.trainer.optimizer.train()

    def snapshot(self) -> ExitStack:
        """Call this between steps. Closing the result puts back all state that a failed step has changed."""
        undo = ExitStack()
        undo.callback(RandomState(self.args.device).restore)
        for part in self.parts:
            part.snapshot(undo)
        return undo

    # From start to end

    @contextmanager
    def session(self, resume: Resume) -> Iterator[Path | None]:
        """The context for all of a run's steps. It yields the checkpoint to load weights and optimiser from."""
        self.reason_to_stop, self.kept_step, self.warnings = None, None, []
        resume = self.args.resume_from_checkpoint if resume is None else resume
        with ExitStack() as lock:
            named = [value for name, value in vars(self.args).items() if name.endswith("_name_or_path")]
            checkpoint = resuming.take_folder(self.args, resume, [*self.files.sources(), *named], lock)
            self._load_state(checkpoint)
            with self._recording_the_end():
                with self.checkpointer.in_charge(), self.rescue.saving_on_failure():
                    yield checkpoint
                self._raise_reason_to_stop()
                self._report_result()

    def begin(self) -> None:
        """Call this in the session, once the model is wrapped and any checkpoint is loaded."""
        self.checkpointer.saved_step, self._began = self.step, time.monotonic()
        if self._resumed_from:
            self.files.check_loaded(self._resumed_from)
        else:
            self._first_weights = identity.of_last_trainable(self.trainer.model)
        if self.args.should_save:
            history = self.trainer.state.log_history
            self.record = RunRecord(Path(self.args.output_dir), self._describe(), history, self.step)
            folder.note_run(self.record.folder)
        self.data.note_origin(self.files.origin)
        if self._resumed_from and not self.earlier_totals.steps:
            self.warn(f"`train_loss` and the times cover only the steps after {self.step}.")
        for part in self.parts:
            part.on_train_begin()

    def totals(self, is_running: bool = True) -> Totals:
        trainer = self.trainer
        unlogged = trainer._tr_loss.item() if is_running else 0.0  # at the end, `Trainer` has added it to the total
        steps, seconds = self.step - trainer._initial_global_step, time.monotonic() - self._began
        return self.earlier_totals.plus(steps, trainer._total_loss_scalar + unlogged, seconds)

    def update_record(self, **values: Any) -> None:
        if self.record:
            self.record.update(**values)

    def record_as_ended(self) -> None:
        self.update_record(status="completed" if self._is_complete else "stopped", step=self.step)

    def record_failure(self, error: BaseException) -> None:
        if not isinstance(error, Exception):  # such as Ctrl-C
            self.update_record(status="stopped", step=self.step)
            return
        with suppress(OSError):  # a full disk must not hide the first error
            text = redact("".join(traceback.format_exception(error)), secrets_in_environment())
            self.update_record(status="failed", step=self.step, error=text)

    # Saving

    def save_model(self, target: Path, write_as_usual: Callable[[], None]) -> None:
        is_checkpoint = self.trainer.is_in_train and target == self.checkpointer.path
        with ExitStack() as stack:
            if is_checkpoint:
                self.checkpointer.begin()
            else:
                stack.enter_context(folder.explaining_write_errors(target))
            for part in self.parts:
                stack.enter_context(part.saving_model(target))
            self.files.write(target, is_checkpoint, write_as_usual)
        if self.args.should_save:
            with folder.explaining_write_errors(target):
                self.data.write_trained_rows(target, has_trained=self.step > 0)
        if self.record and target == self.record.folder:
            self.record.update(model_step=self.kept_step or self.step, saved_at_step=self.step)

    def save_checkpoint(self) -> None:
        """Save now, whatever `Trainer`'s schedule says."""
        with patched(self.trainer, "is_in_train", True):  # by which `save_model` knows a checkpoint
            self.trainer._save_checkpoint(self.trainer.model_wrapped, None)
        self.seal_checkpoint()

    def seal_checkpoint(self) -> None:
        """Add the state of all parts to the checkpoint that `Trainer` has just written."""
        state = {PINNED: self.pinned, "totals": vars(self.totals()), "first_weights": self._first_weights}
        for part in self.parts:
            state |= part.state_dict(self.checkpointer.path)
        self.checkpointer.seal(state)
        if self.args.push_to_hub and self.args.should_save:
            folder.keep_records_from_hub(Path(self.args.output_dir))
            Trainer._push_from_checkpoint(self.trainer, str(self.checkpointer.path))
        self.update_record(status="running", step=self.step)

    def _load_state(self, checkpoint: Path | None) -> None:
        state = {}
        if checkpoint:
            state = resuming.read_state(checkpoint)
            for part in self.parts:
                part.adapt_to(state)
        pinned = without_secrets(self.args.pinned_settings())
        for part in self.parts:
            pinned |= part.pinned_settings()
        self.pinned = json.loads(to_json(pinned))  # as a checkpoint would give them back
        if checkpoint:
            resuming.check_pinned(checkpoint, state[PINNED], self.pinned)
        for part in self.parts:
            part.load_state_dict(state, checkpoint)
        self._resumed_from, self._first_weights = checkpoint, state.get("first_weights")
        self.earlier_totals = Totals(**state.get("totals", {}))
        if checkpoint and self.args.should_save:
            folder.set_aside_later(Path(self.args.output_dir), checkpoint)

    def _describe(self) -> State:
        description = {
            "trainer": self.trainer.name_in_record,
            "model": self.trainer.model.name_or_path,
            "backend": backends.describe(self.trainer.accelerator),
            "max_steps": None if self.max_steps == OPEN_ENDED else self.max_steps,
            "config": without_secrets(self.args.to_dict()) | {"save_total_limit": self.checkpointer.limit},
            "origin": self.files.origin and self.files.origin.describe(Path(self.args.output_dir)),
            "warnings": self.warnings,
        }
        for part in self.parts:
            description |= part.describe()
        return description

    @contextmanager
    def _recording_the_end(self) -> Iterator[None]:
        try:
            yield
        except GeneratorExit:  # a loop of the user's was dropped without being closed
            with suppress(OSError):
                self.record_as_ended()
            raise
        except BaseException as error:
            self.record_failure(error)
            raise
        else:
            self.record_as_ended()
        finally:
            for part in self.parts:
                part.on_train_end()
            if self.reason_to_stop:
                self.trainer.accelerator.wait_for_everyone()

    def _raise_reason_to_stop(self) -> None:
        if self.reason_to_stop is None:
            return
        message = str(self.reason_to_stop)
        if self.step > 0 and self.checkpointer.is_up_to_date:
            message += f" Step {self.step} is saved."
            if not self.args.save_only_model:
                message += " Go on from it with `resume_from_checkpoint`."
        raise type(self.reason_to_stop)(message) from self.reason_to_stop.__cause__

    @property
    def _is_complete(self) -> bool:
        return self.step >= self.max_steps or self.max_steps == OPEN_ENDED

    def _report_result(self) -> None:
        if not self._is_complete:
            self.warn(f"The run stopped early, after {self.step} of its {self.max_steps} steps.")
        if self.step and self._first_weights == identity.of_last_trainable(self.trainer.model):
            self.warn("The run learnt nothing: no step had both a gradient and a learning rate.")
        if self.kept_step:
            self.update_record(kept_step=self.kept_step)
        for part in self.parts:
            for warning in part.warnings():
                self.warn(warning)
