"""The parts of a diffusion run that have state: its place in the prompts, and its model's files."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from trl_ext.models.loading import has_adapter
from trl_ext.models.weights import describe_adapter
from trl_ext.seeds import seed_from
from trl_ext.sequences import Example
from trl_ext.trainers.run.cursor import PromptCursor
from trl_ext.trainers.run.files import ModelFiles
from trl_ext.trainers.run.lifecycle import Run
from trl_ext.trainers.run.stateful import State, Stateful

TRAINING, EVALUATION, CHOICE = range(3)  # keys for seeds


class Order(NamedTuple):
    """An image to make."""

    example: Example
    seed: int

    @property
    def prompt(self) -> str:
        return (self.example.fields or {})["prompt"]


class Orders(Stateful):
    """The images that a run makes, in order. All processes call each method together."""

    def __init__(self, run: Run, reward_names: list[str]) -> None:
        self._args, self._reward_names = run.args, reward_names
        self._cursor = PromptCursor(run.data, batch_size=1)

    def draw(self, count: int) -> list[Order]:
        """Where there are few prompts they come several times, each with its own noise."""
        first = self._cursor.drawn
        numbered = enumerate(self._cursor.draw(count), first)
        return [Order(example, seed_from(self._args.seed, TRAINING, number)) for number, example in numbered]

    def pinned_settings(self) -> State:
        return {"reward_funcs": self._reward_names}

    def load_state_dict(self, state: State, checkpoint: Path | None) -> None:
        self._cursor.seek(0 if self._args.ignore_data_skip else state.get("prompts_drawn", 0))

    def snapshot(self, undo: ExitStack) -> None:
        undo.callback(self._cursor.seek, self._cursor.drawn)

    def state_dict(self, checkpoint: Path) -> State:
        return {"prompts_drawn": self._cursor.drawn}


class PipelineFiles(ModelFiles):
    def __init__(self, run: Run) -> None:
        self._trainer = run.trainer

    def write(self, folder: Path, is_checkpoint: bool, write_as_usual: Callable[[], None]) -> None:
        """A whole pipeline is written only at the end, as most of it never changes."""
        model = self._trainer.model
        if is_checkpoint:
            write_as_usual()
        if self._trainer.args.should_save and (has_adapter(model.unet) or not is_checkpoint):
            model.save_for_diffusers(folder)

    def pinned_settings(self) -> State:
        unet = self._trainer.model.unet
        return {"has adapter": has_adapter(unet), **(describe_adapter(unet) if has_adapter(unet) else {})}
