"""Make each checkpoint whole or absent. `Trainer` writes most of the files, and a seal then marks them as complete."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from transformers import Trainer

from trl_ext.patching import patched
from trl_ext.runs import checkpoints, folder
from trl_ext.trainers.run.stateful import State


class Checkpointer:
    """All processes call each method together."""

    def __init__(self, trainer: Trainer) -> None:
        self.limit: int | None = None  # the user's `save_total_limit`
        self.saved_step: int | None = None  # of the last whole checkpoint
        self._trainer = trainer
        self._unfinished: Path | None = None

    @property
    def path(self) -> Path:
        """Where the checkpoint of the current step belongs."""
        return Path(self._trainer.args.output_dir) / f"checkpoint-{self._trainer.state.global_step}"

    @property
    def is_up_to_date(self) -> bool:
        return self._trainer.state.global_step == self.saved_step

    @property
    def is_writing(self) -> bool:
        return self._unfinished is not None

    @contextmanager
    def in_charge(self) -> Iterator[None]:
        """The context for training. In it, a write that fails leaves no partial checkpoint, and says what to do."""
        self.limit = self._trainer.args.save_total_limit
        try:
            # `Trainer` would delete old checkpoints before the new one is sealed.
            with patched(self._trainer.args, "save_total_limit", None):
                yield
        except Exception as error:
            if self._unfinished is None or not folder.is_write_error(error):
                raise
            message = folder.cannot_write(self._unfinished, error)
            checkpoints.discard(self._unfinished)
            if self.saved_step:
                message += f" checkpoint-{self.saved_step} is whole: make room, and resume from it."
            raise OSError(message) from error
        finally:
            self._unfinished = None

    def begin(self) -> None:
        self._unfinished = self.path
        if self._trainer.args.should_save:
            checkpoints.discard(self._unfinished)  # a killed run may have left it, or one that got further
        self._trainer.accelerator.wait_for_everyone()

    def seal(self, state: State) -> None:
        args, accelerator = self._trainer.args, self._trainer.accelerator
        accelerator.wait_for_everyone()
        if args.should_save:
            checkpoints.seal(self.path, {"weights_only": args.save_only_model, **state})
        self.saved_step, self._unfinished = self._trainer.state.global_step, None
        if args.should_save:
            checkpoints.rotate(self.path, self.limit, self._trainer.state.best_model_checkpoint)
        accelerator.wait_for_everyone()  # a launcher ends all processes as soon as one of them stops
