"""Log-probabilities from hidden states, without ever holding all the logits.

Shapes: N positions, H hidden size, V vocabulary, W width of a tile.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from trl_ext.engine.request import Request
from trl_ext.engine.scores import COLUMNS

# Logits held at once: within the cache on a CPU, and enough to keep an accelerator busy.
CPU_TILE = 2**20
DEVICE_TILE = 2**26
# Logits kept for the backward pass, which computes the others again.
KEPT_LOGITS = 2**26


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

    def slope(self, transformed: Tensor) -> Tensor | float:
        return self.scale if self.cap is None else self.scale * (1 - (transformed / self.cap) ** 2)


def compute_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype in which a matrix multiply with this tensor would run."""
    device = tensor.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else tensor.dtype


def score_linear(
    head: torch.nn.Linear, hidden: Tensor, targets: Tensor, transform: LogitTransform, stats: bool, in_place: bool
) -> Tensor:
    """The score table of a plain linear head, one slice of the vocabulary at a time.

    With `in_place`, the weight's gradient is added straight to any that it has, unseen by autograd's hooks.
    """
    kept = KEPT_LOGITS if torch.is_grad_enabled() else 0
    return _LinearScores.apply(hidden, head.weight, head.bias, targets, transform, stats, in_place, kept)


def score_in_chunks(
    logits_of: Callable[[Tensor], Tensor],
    hidden: Tensor,
    targets: Tensor,
    request: Request,
    teacher_hidden: Tensor | None,
    chunks: int,
) -> Tensor:
    """The score table of any other head, and of losses that need whole rows of logits.

    Each head is called exactly `chunks` times, however few the positions.
    """

    def score(hidden: Tensor, rows: Tensor) -> Tensor:
        logits = logits_of(hidden)
        logits = logits if request.temperature == 1 else logits / request.temperature
        target_logits = logits.gather(1, targets[rows].to(logits.device)[:, None])[:, 0]
        summary = _summarise(logits.detach().clone(), request.stats)
        _, entropies, *stats, divergences, values = _table([summary], target_logits.detach(), logits.shape[1]).T
        if request.entropy_gradient:
            entropies = -(logits.softmax(1) * logits.log_softmax(1)).sum(1)
        if request.teacher and teacher_hidden is not None:
            with torch.no_grad():
                teacher_logits = request.teacher.engine.logits_of(teacher_hidden[rows]).to(logits.device)
            divergences = request.teacher.divergence(logits, teacher_logits)
        return torch.stack([target_logits - logits.logsumexp(1), entropies, *stats, divergences, values], dim=1)

    count = len(targets)
    rows = torch.arange(max(count, chunks), device=hidden.device).clamp(max=count - 1)
    parts = zip(hidden[rows].tensor_split(chunks), rows.tensor_split(chunks), strict=True)
    return torch.cat([checkpoint(score, *part, use_reentrant=False) for part in parts])[:count]


def _summarise(logits_NW: Tensor, stats: bool, scratch_NW: Tensor | None = None) -> Tensor:
    """Sums over one tile, from which `_table` derives those over the vocabulary. Overwrites the tile."""
    peak = logits_NW.amax(1)
    if not stats:
        return torch.stack([peak, logits_NW.sub_(peak[:, None]).exp_().sum(1)])
    total = logits_NW.sum(1)
    weights = torch.exp(logits_NW.sub_(peak[:, None]), out=scratch_NW)
    squares = torch.linalg.vector_norm(weights, dim=1).square()
    return torch.stack([peak, weights.sum(1), logits_NW.mul_(weights).sum(1), squares, total])


def _table(summaries: list[Tensor], target_logits: Tensor, vocabulary: int) -> Tensor:
    peaks, masses, *others = torch.stack(summaries, dim=1)  # each [tiles, N]
    peak = peaks.amax(0)
    offsets = peaks - peak
    rescale = offsets.exp()
    mass = (masses * rescale).sum(0)
    logps = target_logits - peak - mass.log()
    if not others:
        return F.pad(logps[:, None], (0, COLUMNS - 1))
    weighted, squares, totals = others
    entropies = mass.log() - ((weighted + masses * offsets) * rescale).sum(0) / mass
    log_sum_sq = (squares * rescale.square()).sum(0).log() - 2 * mass.log()
    columns = [logps, entropies, (target_logits >= peak).float(), totals.sum(0) / vocabulary, log_sum_sq]
    return F.pad(torch.stack(columns, 1), (0, COLUMNS - len(columns)))


def _tiles(positions: int, vocabulary: int, device: torch.device) -> list[slice]:
    """Each tile adds to the gradient of all positions, so many positions need wider ones."""
    width = max(
        128 if positions <= 2048 else 512, (CPU_TILE if device.type == "cpu" else DEVICE_TILE) // positions // 128 * 128
    )
    return [slice(start, min(start + width, vocabulary)) for start in range(0, vocabulary, width)]


def _buffer_for(tiles: list[slice], hidden_NH: Tensor) -> Callable[[slice], Tensor]:
    """One float32 buffer for all tiles. Fresh ones between those that are kept would each take new pages."""
    rows, buffer = len(hidden_NH), hidden_NH.new_empty(len(hidden_NH) * tiles[0].stop, dtype=torch.float32)
    return lambda tile: buffer[: rows * (tile.stop - tile.start)].view(rows, -1)


def _put_targets(values_NW: Tensor, tile: slice, targets: Tensor, target_values: Tensor) -> Tensor:
    """Overwrite each row's target column, where it lies in this tile."""
    columns = (targets - tile.start).clamp(0, values_NW.shape[1] - 1)[:, None]
    inside = columns == (targets - tile.start)[:, None]
    return values_NW.scatter_(1, columns, torch.where(inside, target_values[:, None], values_NW.gather(1, columns)))


def _project(hidden_NH: Tensor, weight_WH: Tensor, bias_V: Tensor | None, tile: slice) -> Tensor:
    return F.linear(hidden_NH, weight_WH, None if bias_V is None else bias_V[tile].to(hidden_NH.dtype))


class _LinearScores(torch.autograd.Function):
    """Tiles run over the vocabulary, not the positions, so each row of the weight's gradient is written once."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        transform: LogitTransform,
        stats: bool,
        in_place: bool,
        kept: int,
    ) -> Tensor:
        dtype = compute_dtype(weight)
        with torch.autocast(hidden.device.type, enabled=False):
            # The target's logit matters most and is cheap, so it is spared the rounding of half precision.
            exact = (hidden.float() * weight[targets].float()).sum(1)
            target_logits = transform(exact if bias is None else exact + bias[targets].float())
            ctx.hidden_dtype, hidden = hidden.dtype, hidden.to(dtype)
            summaries, kept_tiles = [], []
            tiles = _tiles(len(hidden), len(weight), hidden.device)
            buffer, scratch = _buffer_for(tiles, hidden), _buffer_for(tiles, hidden)
            for tile in tiles:
                raw = _project(hidden, weight[tile].to(dtype), bias, tile)
                if tile.stop * len(hidden) <= kept:
                    kept_tiles.append(raw)
                logits = transform(buffer(tile).copy_(raw))
                summaries.append(_summarise(_put_targets(logits, tile, targets, target_logits), stats, scratch(tile)))
            table = _table(summaries, target_logits, len(weight))
        ctx.transform, ctx.in_place = transform, in_place
        ctx.save_for_backward(hidden, weight, bias, targets, target_logits, table[:, 0].clone(), *kept_tiles)
        return table

    @staticmethod
    def backward(ctx: Any, grad_table: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, target_logits, logps, *kept_tiles = ctx.saved_tensors
        transform, grad = ctx.transform, grad_table[:, 0]
        log_norms = (target_logits - logps)[:, None]
        grad_targets = -grad * logps.expm1() * transform.slope(target_logits)
        grad_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        adds_in_place = ctx.in_place and ctx.needs_input_grad[1] and weight.is_leaf and weight.grad is not None
        grad_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] and not adds_in_place else None
        grad_bias = torch.empty_like(bias) if ctx.needs_input_grad[2] else None
        buffer = _buffer_for(tiles := _tiles(len(hidden), len(weight), hidden.device), hidden)
        for number, tile in enumerate(tiles):
            weight_WH = weight[tile].to(hidden.dtype)
            raw = kept_tiles[number] if number < len(kept_tiles) else _project(hidden, weight_WH, bias, tile)
            logits = transform(buffer(tile).copy_(raw))
            factor = -grad[:, None] * transform.slope(logits)
            grad_logits = _put_targets(logits.sub_(log_norms).exp_().mul_(factor), tile, targets, grad_targets)
            if grad_bias is not None:
                grad_bias[tile] = grad_logits.sum(0)
            grad_logits = grad_logits.to(hidden.dtype)
            grad_hidden += grad_logits @ weight_WH
            if adds_in_place:
                weight.grad[tile].add_(grad_logits.T @ hidden)
            elif grad_weight is not None:
                grad_weight[tile] = grad_logits.T @ hidden
        return grad_hidden.to(ctx.hidden_dtype), grad_weight, grad_bias, None, None, None, None, None
