from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from trl_ext.errors import InputError
from trl_ext.synthesis.config import SynthConfig
from trl_ext.synthesis.job import Job
from trl_ext.synthesis.sample import Sample


@dataclass
class Stage:
    """A step of the pipeline: it returns a sample, changed or not, or raises `Drop`. Its fields are its options."""

    needs: ClassVar[str | None] = None  # a config option that the stage cannot do without
    at_once: ClassVar[bool] = True  # if false, the stage gets one sample at a time, in order
    compares: ClassVar[bool] = False  # whether it compares answers, by the config's `match`

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    def prepare(self, config: SynthConfig) -> None:
        """Set up, and raise any error, before a call is paid for."""

    def calls(self, config: SynthConfig) -> int:
        """The most calls that one sample takes, if every reply can be read."""
        return 0

    def __call__(self, sample: Sample, job: Job) -> Sample:
        raise NotImplementedError


@dataclass
class UsersStage(Stage):
    function: Callable[[Sample, Job], Sample]

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__)

    def __call__(self, sample: Sample, job: Job) -> Sample:
        if not isinstance(result := self.function(sample, job), Sample):
            raise InputError(
                f"The stage `{self.name}` must return a `Sample` or raise `Drop`, and gave {result!r:.40}."
            )
        return result
