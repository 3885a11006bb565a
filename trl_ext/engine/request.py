"""What the engine is to compute besides log-probabilities."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor

from trl_ext.sequences import TokenSequence

if TYPE_CHECKING:
    from trl_ext.engine.engine import Engine


@dataclass(frozen=True)
class Teacher:
    engine: "Engine"
    divergence: Callable[[Tensor, Tensor], Tensor]  # from the student's and the teacher's logits, one value a position


@dataclass(frozen=True)
class Request:
    stats: bool = False
    router_loss: bool = False
    spare_bytes: int = 0  # for activations that checkpointing would otherwise compute again
    temperature: float = 1.0
    entropy_gradient: bool = False
    teacher: Teacher | None = None
    # From the head's inputs at a pack's scored tokens, and its sequences, to `Scores.values`.
    critic: Callable[[Tensor, list[TokenSequence]], Tensor] | None = None


LOGPS_ALONE = Request()
