"""A language model's head, and the two ways to score with it: in tiles of its weight, or in chunks of positions."""

from dataclasses import dataclass
from functools import partial
from math import ceil
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from trl_ext.engine import logprobs
from trl_ext.engine.head_hooks import Project
from trl_ext.engine.logprobs import Logits
from trl_ext.engine.tiles import Formula, LogitTransform

CPU_LOGITS_PER_CHUNK = 2**24
DEVICE_LOGITS_PER_CHUNK = 2**27  # a thousand positions of a large vocabulary, which keep its multiply efficient


@dataclass(frozen=True)
class Head:
    module: Any  # None where the model's own logits stand in for the head's inputs
    transform: LogitTransform
    autocast: torch.dtype | None

    @property
    def is_linear(self) -> bool:
        return type(self.module) is nn.Linear and "forward" not in vars(self.module)

    def logits(self, states: Tensor) -> Tensor:
        """The logits that the model would return for these hidden states, in float32."""
        return self.transform(self._project(states).float())

    @torch.no_grad()
    def as_teacher(self, states: Tensor, device: torch.device, in_tiles: bool) -> Logits:
        if not in_tiles:
            return Logits(self._project(states).to(device))
        return Logits(states.to(self.autocast or self.module.weight.dtype), self.module.weight, self.module.bias)

    def _project(self, states: Tensor) -> Tensor:
        with torch.autocast(states.device.type, self.autocast, enabled=bool(self.autocast)):
            return states if self.module is None else self.module(states)


def count_chunks(positions: int, vocabulary: int, device: torch.device) -> int:
    return ceil(positions * vocabulary / (CPU_LOGITS_PER_CHUNK if device.type == "cpu" else DEVICE_LOGITS_PER_CHUNK))


@dataclass(frozen=True)
class Scoring:
    """How one pack's positions go through the head."""

    head: Head
    formula: Formula
    teacher: tuple[Head, Tensor] | None  # with its inputs at the same positions
    in_tiles: bool

    @classmethod
    def of(cls, head: Head, teacher: tuple[Head, Tensor] | None, formula: Formula) -> "Scoring":
        return cls(head, formula, teacher, head.is_linear and (teacher is None or _can_read(teacher[0], head)))

    def table(self, project: Project, states: Tensor, targets: Tensor, chunks: int, may_add_in_place: bool) -> Tensor:
        """Call this inside the head's own call, where ZeRO-3 and FSDP have gathered its weight."""
        if not self.in_tiles:
            return self._in_chunks(project, states, targets, chunks)
        weight, bias = self.head.module.weight, self.head.module.bias
        # A half-precision gradient goes through autograd, where a hook may accumulate it in higher precision.
        in_place = may_add_in_place and weight.dtype == torch.float32
        teacher = self._teacher_at(slice(None), states.device)
        return logprobs.score(Logits(states, weight, bias), teacher, targets, self.formula, in_place)

    def _in_chunks(self, project: Project, states: Tensor, targets: Tensor, chunks: int) -> Tensor:
        """Call the head exactly `chunks` times, repeating a row if needed, so that all processes gather it as often."""

        def score(states: Tensor, rows: Tensor) -> Tensor:
            logits = Logits(project(states))
            teacher = self._teacher_at(rows, logits.values.device)
            return logprobs.score(logits, teacher, targets[rows].to(logits.values.device), self.formula)

        count = len(targets)
        rows = torch.arange(max(count, chunks), device=states.device).clamp(max=count - 1)
        parts = zip(states.index_select(0, rows).tensor_split(chunks), rows.tensor_split(chunks), strict=True)
        return torch.cat([checkpoint(score, *part, use_reentrant=False) for part in parts])[:count]

    def _teacher_at(self, rows: Tensor | slice, device: torch.device) -> logprobs.TeacherLogits | None:
        if self.teacher is None:
            return None
        head, states = self.teacher
        rows = rows.to(states.device) if isinstance(rows, Tensor) else rows
        return partial(head.as_teacher, states[rows], device, self.in_tiles)


def _can_read(teacher: Head, student: Head) -> bool:
    """Whether the teacher's head weight can be read directly. ZeRO-3 gathers it only inside the head's own call."""
    if not teacher.is_linear or hasattr(teacher.module.weight, "ds_id"):
        return False
    return teacher.module.weight.device == student.module.weight.device
