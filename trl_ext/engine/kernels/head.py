"""`TileArithmetic` in Triton: each method reads its tile once, and holds no float32 copy of it."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from trl_ext.engine.kernels.launch import launch, tanh
from trl_ext.engine.tiles import Divergence, Tile, TileArithmetic, Upstream

BLOCK = 2048
LOWEST = tl.constexpr(-1e30)  # stands in for minus infinity, whose differences would be NaN


class FusedTileArithmetic(TileArithmetic):
    _upstream: Tensor | None = None

    def summarise(self, tile: Tile) -> Tensor:
        sums = self.target_logits.new_empty(len(self.targets), 8)
        self._launch(_summarise, 1, tile, self.targets, self.target_logits, sums, tile.start, STATS=self.formula.stats)
        return sums.T

    def js_terms(self, tile: Tile, student_norm: Tensor, teacher_norm: Tensor) -> Tensor:
        terms = self.target_logits.new_empty(len(self.targets), 2)
        self._launch(_js_terms, 1, tile, student_norm.contiguous(), teacher_norm.contiguous(), terms)
        return terms.T

    def gradient(self, tile: Tile, upstream: Upstream) -> Tensor:
        if self._upstream is None:
            self._upstream = torch.stack(upstream, 1)
        grad, blocks = tile.student.new_empty(tile.student.shape), triton.cdiv(tile.student.shape[1], BLOCK)
        tensors = self.targets, self.target_logits, self._upstream, grad
        self._launch(_gradient, blocks, tile, *tensors, tile.start, ENTROPY=self.formula.entropy_gradient)
        return grad

    def _launch(self, kernel: Any, blocks: int, tile: Tile, *own: Any, **constants: Any) -> None:
        formula, student = self.formula, tile.student.contiguous()
        shared = 0 if tile.teacher is None else tile.teacher.shape[1]
        teacher = tile.teacher.contiguous() if tile.teacher is not None and shared else student
        divergence = formula.divergence or Divergence()
        launch(
            kernel,
            (len(student), blocks),
            student,
            teacher,
            student.shape[1],
            shared,
            formula.transform.scale,
            formula.teacher_transform.scale,
            1 / divergence.temperature,
            divergence.js_weight,
            *own,
            CAP=formula.transform.cap,
            TEACHER_CAP=formula.teacher_transform.cap,
            KIND=formula.divergence and divergence.kind,
            BLOCK=BLOCK,
            num_warps=8,
            **constants,
        )


@triton.jit
def _logits(row: tl.tensor, columns: tl.tensor, width: tl.tensor, scale: tl.tensor, CAP: tl.constexpr) -> tl.tensor:
    logits = tl.load(row + columns, columns < width, 0.0).to(tl.float32) * scale
    if CAP is not None:
        logits = tanh(logits / CAP) * CAP
    return logits


@triton.jit
def _add_block(peak: tl.tensor, logits: tl.tensor, inside: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A step of the online softmax: the new peak, the factor for the sums so far, and this block's weights."""
    new_peak = tl.maximum(peak, tl.max(tl.where(inside, logits, LOWEST), 0))
    return new_peak, tl.exp(peak - new_peak), tl.exp(tl.where(inside, logits - new_peak, LOWEST))


@triton.jit
def _mixture(student: tl.tensor, teacher: tl.tensor, js_weight: tl.tensor) -> tl.tensor:
    larger = tl.maximum(student, teacher)
    return larger + tl.log(js_weight * tl.exp(teacher - larger) + (1 - js_weight) * tl.exp(student - larger))


@triton.jit(do_not_specialize=["start"])
def _summarise(
    student: tl.tensor,
    teacher: tl.tensor,
    width: tl.tensor,
    shared: tl.tensor,
    scale: tl.tensor,
    teacher_scale: tl.tensor,
    softening: tl.tensor,
    js_weight: tl.tensor,
    targets: tl.tensor,
    target_logits: tl.tensor,
    sums: tl.tensor,
    start: tl.tensor,
    STATS: tl.constexpr,
    CAP: tl.constexpr,
    TEACHER_CAP: tl.constexpr,
    KIND: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    target, target_logit = tl.load(targets + row) - start, tl.load(target_logits + row)
    zero, lowest = tl.full((), 0.0, tl.float32), tl.full((), LOWEST, tl.float32)
    peak, mass, weighted, squares, total = lowest, zero, zero, zero, zero
    student_peak, student_mass, teacher_peak, teacher_mass, gap = lowest, zero, lowest, zero, zero
    for first in range(0, width, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        rounded = _logits(student + row * width, columns, width, scale, CAP)
        inside = columns < width
        logits = tl.where(inside & (columns == target), target_logit, rounded)
        new_peak, factor, weights = _add_block(peak, logits, inside)
        if STATS:
            weighted = factor * (weighted + (peak - new_peak) * mass) + tl.sum(weights * (logits - new_peak), 0)
            squares = squares * factor * factor + tl.sum(weights * weights, 0)
            total += tl.sum(logits, 0)
        peak, mass = new_peak, mass * factor + tl.sum(weights, 0)
        if KIND is not None:
            ours = rounded * softening
            theirs = _logits(teacher + row * shared, columns, shared, teacher_scale, TEACHER_CAP) * softening
            student_peak, student_factor, student_weights = _add_block(student_peak, ours, columns < shared)
            teacher_peak, teacher_factor, teacher_weights = _add_block(teacher_peak, theirs, columns < shared)
            student_mass = student_mass * student_factor + tl.sum(student_weights, 0)
            teacher_mass = teacher_mass * teacher_factor + tl.sum(teacher_weights, 0)
            if KIND == "forward_kl":
                gap = gap * teacher_factor + tl.sum(teacher_weights * (theirs - ours), 0)
            else:
                gap = gap * student_factor + tl.sum(student_weights * (ours - theirs), 0)
    # A mass is at least 1, unless the teacher has no column in this tile.
    student_mass = tl.maximum(student_mass, 1.0, tl.PropagateNan.ALL)
    teacher_mass = tl.maximum(teacher_mass, 1.0, tl.PropagateNan.ALL)
    tl.store(sums + row * 8, peak)
    tl.store(sums + row * 8 + 1, mass)
    tl.store(sums + row * 8 + 2, weighted)
    tl.store(sums + row * 8 + 3, squares)
    tl.store(sums + row * 8 + 4, total)
    tl.store(sums + row * 8 + 5, student_peak + tl.log(student_mass))
    tl.store(sums + row * 8 + 6, teacher_peak + tl.log(teacher_mass))
    tl.store(sums + row * 8 + 7, gap / (teacher_mass if KIND == "forward_kl" else student_mass))


@triton.jit
def _js_terms(
    student: tl.tensor,
    teacher: tl.tensor,
    width: tl.tensor,
    shared: tl.tensor,
    scale: tl.tensor,
    teacher_scale: tl.tensor,
    softening: tl.tensor,
    js_weight: tl.tensor,
    student_norms: tl.tensor,
    teacher_norms: tl.tensor,
    terms: tl.tensor,
    CAP: tl.constexpr,
    TEACHER_CAP: tl.constexpr,
    KIND: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    student_norm, teacher_norm = tl.load(student_norms + row), tl.load(teacher_norms + row)
    student_term, teacher_term = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for first in range(0, shared, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        ours = _logits(student + row * width, columns, shared, scale, CAP) * softening - student_norm
        theirs = _logits(teacher + row * shared, columns, shared, teacher_scale, TEACHER_CAP) * softening - teacher_norm
        mixture = _mixture(ours, theirs, js_weight)
        student_term += tl.where(columns < shared, tl.exp(ours) * (ours - mixture), 0.0)
        teacher_term += tl.where(columns < shared, tl.exp(theirs) * (theirs - mixture), 0.0)
    tl.store(terms + row * 2, tl.sum(student_term, 0))
    tl.store(terms + row * 2 + 1, tl.sum(teacher_term, 0))


@triton.jit(do_not_specialize=["start"])
def _gradient(
    student: tl.tensor,
    teacher: tl.tensor,
    width: tl.tensor,
    shared: tl.tensor,
    scale: tl.tensor,
    teacher_scale: tl.tensor,
    softening: tl.tensor,
    js_weight: tl.tensor,
    targets: tl.tensor,
    target_logits: tl.tensor,
    upstream: tl.tensor,
    result: tl.tensor,
    start: tl.tensor,
    ENTROPY: tl.constexpr,
    CAP: tl.constexpr,
    TEACHER_CAP: tl.constexpr,
    KIND: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    fields = upstream + row * 9  # those of `Upstream`, in its order
    log_norm, grad_logp, grad_target = tl.load(fields), tl.load(fields + 1), tl.load(fields + 2)
    rounded = _logits(student + row * width, columns, width, scale, CAP)
    is_target = columns == tl.load(targets + row) - start
    logits = tl.where(is_target, tl.load(target_logits + row), rounded)
    probabilities = tl.exp(logits - log_norm)
    grad = tl.where(is_target, grad_target, -grad_logp * probabilities)
    if ENTROPY:
        entropy, grad_entropy = tl.load(fields + 3), tl.load(fields + 4)
        grad -= grad_entropy * probabilities * (logits - log_norm + entropy)
    if KIND is not None:
        student_norm, teacher_norm = tl.load(fields + 5), tl.load(fields + 6)
        student_term, grad_divergence = tl.load(fields + 7), tl.load(fields + 8)
        ours = rounded * softening - student_norm
        theirs = _logits(teacher + row * shared, columns, shared, teacher_scale, TEACHER_CAP) * softening - teacher_norm
        if KIND == "forward_kl":
            by_divergence = tl.exp(ours) - tl.exp(theirs)
        elif KIND == "reverse_kl":
            by_divergence = tl.exp(ours) * (ours - theirs - student_term)
        else:
            by_divergence = tl.exp(ours) * ((1 - js_weight) * (ours - _mixture(ours, theirs, js_weight)) - student_term)
        grad += tl.where(columns < shared, by_divergence * grad_divergence * softening, 0.0)
    if CAP is not None:
        grad *= 1 - (logits / CAP) * (logits / CAP)
    tl.store(result + row * width + columns, grad * scale, columns < width)
