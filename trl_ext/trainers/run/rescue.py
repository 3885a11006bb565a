"""Save a run's last whole step when what follows it fails."""

import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
from transformers import TrainerCallback

from trl_ext.errors import logger

if TYPE_CHECKING:
    from trl_ext.trainers.run.lifecycle import Run

WAIT_FOR_THE_OTHERS = timedelta(seconds=20)


class Rescue(TrainerCallback):
    """Takes a snapshot of the run after each step. It serves until the optimiser changes the weights again."""

    def __init__(self, run: "Run") -> None:
        self.run = run
        self._undo: ExitStack | None = None

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        self._undo = None

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._undo = self.run.snapshot()

    def on_log(self, *_: Any, **__: Any) -> None:
        """Logging has taken the waiting metrics, which an older snapshot would bring back."""
        if self._undo:
            self.on_step_end()

    @contextmanager
    def saving_on_failure(self) -> Iterator[None]:
        self._undo = None
        try:
            yield
        except BaseException as error:
            if self._undo and self._can_save and self._saves_after(error):
                if isinstance(error, torch.OutOfMemoryError):
                    traceback.clear_frames(error.__traceback__)  # they hold the step's tensors
                self._undo.close()
                self._save()
            raise

    @property
    def _can_save(self) -> bool:
        """Not if saving is what has failed, if the step is saved already, or if the best checkpoint has been loaded."""
        checkpointer = self.run.checkpointer
        return not (checkpointer.is_writing or checkpointer.is_up_to_date) and self.run.kept_step is None

    def _saves_after(self, error: BaseException) -> bool:
        trainer, processes = self.run.trainer, self.run.args.world_size
        if isinstance(error, KeyboardInterrupt):
            # In `train`, only a second Ctrl-C gets here, which means "at once". DeepSpeed may be amid its update.
            return processes == 1 and not (trainer.is_in_train or trainer.is_deepspeed_enabled)
        return isinstance(error, Exception) and _all_failed_alike(error, processes)

    def _save(self) -> None:
        self.run.trainer.model.zero_grad()
        try:
            self.run.save_checkpoint()
        except Exception as error:  # the first error is the one to act on
            logger.warning(f"Step {self.run.step} could not be saved: {error}")
        else:
            logger.warning(f"Step {self.run.step} is saved. Go on from it with `resume_from_checkpoint`.")


def _all_failed_alike(error: Exception, processes: int) -> bool:
    """Saving takes all processes. One that has not failed is waiting in a collective, and would never join."""
    if processes == 1:
        return True
    place = [(frame.name, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    places: list[object] = [None] * processes
    try:
        group = torch.distributed.new_group(backend="gloo", timeout=WAIT_FOR_THE_OTHERS)
        torch.distributed.all_gather_object(places, place, group)
    except RuntimeError:
        return False
    return all(other == place for other in places)
