"""What an entry of a race is, and what is measured of it."""

from dataclasses import dataclass, field
from statistics import median
from typing import Any

from benchmarks.profiles import Profile

OUT_OF_TIME = "out of time"


@dataclass(frozen=True)
class Entry:
    library: str
    batch_size: int = 8
    options: dict[str, Any] = field(default_factory=dict)
    patches: dict[str, Any] = field(default_factory=dict)  # functions of the engine, and what they return instead
    sorts: bool = False  # each step's rows by length, which saves padding and leaves the update as it is
    cudnn_attention: bool = True


@dataclass
class Step:
    seconds: float  # by the clock. The first step begins with the constructor.
    ahead: float = 0.0  # what was done for it before it, less what it did for later steps
    generation: float = 0.0
    sampled: int = 0

    @property
    def cost(self) -> float:
        return self.seconds + self.ahead


@dataclass
class Result:
    steps: list[Step] = field(default_factory=list)
    warm_up: int = 1
    seconds: float | None = None  # to the end of `train()`, less a profiled step
    gigabytes: float = 0.0
    reserved_gigabytes: float = 0.0  # by CUDA's allocator
    loss: float | None = None
    first_gradient_norm: float | None = None
    profile: Profile | None = None
    messages: list[str] = field(default_factory=list)  # trl-ext's, which say when a fast path was given up
    failure: str | None = None

    @property
    def warm_steps(self) -> dict[int, Step]:
        """An entry that ran out of time keeps those that it had made."""
        if self.failure not in (None, OUT_OF_TIME):
            return {}
        return dict(enumerate(self.steps[self.warm_up :], self.warm_up))

    @property
    def warm_seconds(self) -> float | None:
        return median(step.cost for step in self.warm_steps.values()) if self.warm_steps else None
