"""The interface between a run and the objects that hold its state."""

from contextlib import AbstractContextManager, ExitStack, nullcontext
from pathlib import Path
from typing import Any

State = dict[str, Any]  # of JSON values


class Stateful:
    """One part of a run, such as its data, its reference or its loss.

    The run calls each method on all its parts, in the order in which they were added, and on all processes together.
    The methods stand here in the order of a run. The parts share one `State` in a checkpoint, so each has its own keys.
    """

    def adapt_to(self, state: State) -> None:
        """On resuming, make up for what differs in the checkpoint, such as the defaults of an earlier release."""

    def pinned_settings(self) -> State:
        """What a resumed run must have in common with its checkpoint."""
        return {}

    def load_state_dict(self, state: State, checkpoint: Path | None) -> None:
        """Called before the checkpoint's weights are loaded. For a new run, `state` is empty and `checkpoint` None."""

    def describe(self) -> State:
        """What to add to `run.json`."""
        return {}

    def on_train_begin(self) -> None:
        """Called once the model is wrapped and any checkpoint is loaded."""

    def on_step_end(self) -> None:
        """Called after each optimiser step, before any logging, evaluation or saving."""

    def snapshot(self, undo: ExitStack) -> None:
        """Called between steps. Add callbacks to `undo` that restore what a failed step could leave half changed."""

    def saving_model(self, folder: Path) -> AbstractContextManager[None]:
        """The context in which the model is written to `folder`, to put files beside it."""
        return nullcontext()

    def state_dict(self, checkpoint: Path) -> State:
        """What must survive a restart. Tensors go into files in `checkpoint`."""
        return {}

    def warnings(self) -> list[str]:
        """What the user must know about the result of a run that has ended without an error."""
        return []

    def on_train_end(self) -> None:
        """Called however the run ends."""
