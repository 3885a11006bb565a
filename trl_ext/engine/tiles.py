"""The arithmetic on one tile of logits, in plain torch. `kernels/head.py` does the same in one pass.

Shapes: N positions, W width of a tile.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


@dataclass(frozen=True)
class Divergence:
    """The divergence between a student's and a teacher's next token, as `objectives.teacher_divergence` defines it.

    Only the logits that both models have count, since sizes of one model family pad their vocabulary differently.
    """

    kind: str = "forward_kl"  # or reverse_kl, or js
    temperature: float = 1.0
    js_weight: float = 0.5


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to its head's output: `cap * tanh(scale * logits / cap)`."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        if self.cap is not None:
            return torch.tanh(logits * (self.scale / self.cap)) * self.cap
        return logits if self.scale == 1 else logits * self.scale

    def at(self, temperature: float) -> "LogitTransform":
        return LogitTransform(self.scale / temperature, None if self.cap is None else self.cap / temperature)

    def derivative(self, transformed: Tensor) -> Tensor | float:
        return self.scale if self.cap is None else self.scale * (1 - (transformed / self.cap) ** 2)


@dataclass(frozen=True)
class Formula:
    """What is computed from the logits."""

    transform: LogitTransform
    stats: bool = False
    entropy_gradient: bool = False  # needs `stats`
    divergence: Divergence | None = None
    teacher_transform: LogitTransform = LogitTransform()


class Tile(NamedTuple):
    """A head's output for a slice of the vocabulary, before its transform."""

    start: int
    student: Tensor  # [N, W]
    teacher: Tensor | None  # narrower where its vocabulary ends first


class Upstream(NamedTuple):
    """The per-position inputs to the gradient of the logits. Fields that the formula does not use are 0."""

    log_norm: Tensor
    grad_logp: Tensor
    grad_target: Tensor  # `grad_logp (1 - p)`, the target logit's gradient, computed so that it stays exact near p = 1
    entropy: Tensor
    grad_entropy: Tensor
    student_norm: Tensor  # both at the divergence's temperature
    teacher_norm: Tensor
    student_term: Tensor  # the part of the divergence that is an expectation under the student
    grad_divergence: Tensor


class TileArithmetic:
    """Processes the tiles of one batch of positions. The float32 `target_logits` replace a tile's rounded values."""

    def __init__(self, formula: Formula, targets: Tensor, target_logits: Tensor) -> None:
        self.formula, self.targets, self.target_logits = formula, targets, target_logits
        self._buffers: dict[str, Tensor] = {}

    def summarise(self, tile: Tile) -> Tensor:
        """Reduce a tile to eight values for each position, [8, N].

        With `peak` as the largest logit and `e = exp(logit - peak)`, the first five are `peak` and the sums of `e`,
        `e (logit - peak)`, `e²` and the logits. The last three serve a divergence: the student's and the teacher's
        log-sum-exp, and the expected difference of their logits within this tile.
        """
        logits = self._logits(tile)
        peak = logits.amax(1)
        sums = [peak, *peak.new_zeros(7, len(peak))]
        if self.formula.stats:
            sums[4] = logits.sum(1)
            weights = torch.exp(logits.sub_(peak[:, None]), out=self._buffer("weights", tile))
            sums[1:4] = weights.sum(1), logits.mul_(weights).sum(1), torch.linalg.vector_norm(weights, dim=1).square()
        else:
            sums[1] = logits.sub_(peak[:, None]).exp_().sum(1)
        if divergence := self.formula.divergence:
            student, teacher = self._softened(tile)
            first, second = (teacher, student) if divergence.kind == "forward_kl" else (student, teacher)
            sums[5:] = student.logsumexp(1), teacher.logsumexp(1), (first.softmax(1) * (first - second)).sum(1)
        return torch.stack(sums)

    def js_terms(self, tile: Tile, student_norm: Tensor, teacher_norm: Tensor) -> Tensor:
        """[2, N]: this tile's share of the student's and the teacher's KL from their mixture."""
        student, teacher = self._softened(tile)
        student, teacher = student - student_norm[:, None], teacher - teacher_norm[:, None]
        mixture = self._mixture(student, teacher)
        return torch.stack([(logps.exp() * (logps - mixture)).sum(1) for logps in (student, teacher)])

    def gradient(self, tile: Tile, upstream: Upstream) -> Tensor:
        """The gradient of `tile.student`, in its dtype. The next call may overwrite the result."""
        logits = self._logits(tile)
        derivative = self.formula.transform.derivative(logits)
        logps = logits.sub_(upstream.log_norm[:, None])
        by_entropy = logps.exp() * (logps + upstream.entropy[:, None]) if self.formula.entropy_gradient else None
        grad = self._with_targets(logps.exp_().mul_(-upstream.grad_logp[:, None]), tile, upstream.grad_target)
        if by_entropy is not None:
            grad.addcmul_(by_entropy, upstream.grad_entropy[:, None], value=-1)
        if self.formula.divergence:
            by_divergence = self._divergence_gradient(tile, upstream)
            grad[:, : by_divergence.shape[1]].addcmul_(by_divergence, upstream.grad_divergence[:, None])
        if self.formula.transform != LogitTransform():
            grad.mul_(derivative)
        return grad.to(tile.student.dtype)

    def _divergence_gradient(self, tile: Tile, upstream: Upstream) -> Tensor:
        divergence = self.formula.divergence
        assert divergence
        student, teacher = self._softened(tile)
        student, teacher = student - upstream.student_norm[:, None], teacher - upstream.teacher_norm[:, None]
        if divergence.kind == "forward_kl":
            return (student.exp() - teacher.exp()) / divergence.temperature
        if divergence.kind == "reverse_kl":
            gaps = student - teacher
        else:
            gaps = (1 - divergence.js_weight) * (student - self._mixture(student, teacher))
        return student.exp() * (gaps - upstream.student_term[:, None]) / divergence.temperature

    def _mixture(self, student: Tensor, teacher: Tensor) -> Tensor:
        assert self.formula.divergence
        weight = self.formula.divergence.js_weight
        return torch.logaddexp(teacher + math.log(weight), student + math.log1p(-weight))

    def _softened(self, tile: Tile) -> tuple[Tensor, Tensor]:
        """Both models' logits at the divergence's temperature, over the columns that both have."""
        formula = self.formula
        assert formula.divergence and tile.teacher is not None
        temperature, width = formula.divergence.temperature, tile.teacher.shape[1]
        student = formula.transform.at(temperature)(tile.student[:, :width].float())
        return student, formula.teacher_transform.at(temperature)(tile.teacher.float())

    def _logits(self, tile: Tile) -> Tensor:
        logits = self.formula.transform(self._buffer("logits", tile).copy_(tile.student))
        return self._with_targets(logits, tile, self.target_logits)

    def _with_targets(self, values_NW: Tensor, tile: Tile, replacements: Tensor) -> Tensor:
        """Overwrite each row's target column, where it lies in this tile."""
        wanted = (self.targets - tile.start)[:, None]
        columns = wanted.clamp(0, values_NW.shape[1] - 1)
        values = torch.where(columns == wanted, replacements[:, None], values_NW.gather(1, columns))
        return values_NW.scatter_(1, columns, values)

    def _buffer(self, name: str, tile: Tile) -> Tensor:
        """Scratch memory that all tiles reuse, which avoids page faults on a CPU. The first tile is the widest."""
        if name not in self._buffers:
            self._buffers[name] = tile.student.new_empty(tile.student.numel(), dtype=torch.float32)
        return self._buffers[name][: tile.student.numel()].view(tile.student.shape)
