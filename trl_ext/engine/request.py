"""What the engine is to compute besides log-probabilities."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from trl_ext.engine.recompute import Room
from trl_ext.sequences import TokenSequence


@dataclass(frozen=True)
class Divergence:
    """Between a student's and a teacher's next token, as `objectives.teacher_divergence` defines it.

    It is taken over the logits that both have: sizes of one model family round their vocabulary up differently.
    """

    kind: str = "forward_kl"  # or reverse_kl, or js
    temperature: float = 1.0
    js_weight: float = 0.5


@dataclass(frozen=True)
class Teacher:
    engine: Any  # the `Engine` of its model
    divergence: Divergence


@dataclass(frozen=True)
class Request:
    stats: bool = False
    router_loss: bool = False
    spare_bytes: int | Room = 0  # for activations that checkpointing would otherwise compute again
    temperature: float = 1.0
    entropy_gradient: bool = False
    teacher: Teacher | None = None
    # From the head's inputs at a pack's scored tokens, and its sequences, to `Scores.values`.
    critic: Callable[[Tensor, list[TokenSequence]], Tensor] | None = None


LOGPS_ALONE = Request()
