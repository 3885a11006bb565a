"""Save a run's last whole step when what follows it fails."""

import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any

import torch
from transformers import TrainerCallback

from trl_ext.errors import logger

WAIT_FOR_THE_OTHERS = timedelta(seconds=20)


class Rescue(TrainerCallback):
    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self._undo: ExitStack | None = None  # leads back to the last whole step, unless the weights have left it

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        self._undo = None

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._undo = ExitStack()
        self.trainer.note_step_state(self._undo)

    def on_log(self, *_: Any, **__: Any) -> None:
        """Logging takes the metrics that were waiting for it."""
        if self._undo:
            self.on_step_end()

    @contextmanager
    def saving_on_failure(self) -> Iterator[None]:
        self._undo = None
        try:
            yield
        except Exception as error:
            trainer = self.trainer
            if self._undo and trainer.can_save_a_new_step and _all_failed_alike(error, trainer.args.world_size):
                if isinstance(error, torch.OutOfMemoryError):
                    traceback.clear_frames(error.__traceback__)  # they hold the step's tensors
                self._undo.close()
                self._save()
            raise

    def _save(self) -> None:
        step = self.trainer.state.global_step
        self.trainer.model.zero_grad()
        try:
            self.trainer.save_checkpoint()
        except Exception as error:  # the first error is the one to act on
            logger.warning(f"Step {step} could not be saved: {error}")
        else:
            logger.warning(f"Step {step} is saved. Go on from it with `resume_from_checkpoint`.")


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
