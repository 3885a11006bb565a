"""What a preference loss is computed from."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Answers:
    """Per-token values of some answers, each [answers, tokens]. Whatever stands at masked positions is ignored."""

    per_token_logps: Tensor
    mask: Tensor
    ref_per_token_logps: Tensor | None = None
    log_sum_sq: Tensor | None = None  # the log of the policy's summed squared probabilities
    token_weights: Tensor | None = None  # how much each token counts in `logp` and `ref_logp`
    divergence: Callable[[Tensor], Tensor] | None = None  # applied to `log_ratio`

    def __getitem__(self, rows: slice) -> "Answers":
        tensors: dict[str, Any] = {name: value[rows] for name, value in vars(self).items() if isinstance(value, Tensor)}
        return replace(self, **tensors)

    def total(self, values: Tensor) -> Tensor:
        return torch.where(self.mask.bool(), values, 0).sum(-1)

    @property
    def length(self) -> Tensor:
        return self.mask.sum(-1).clamp(min=1).to(self.per_token_logps.dtype)

    @property
    def logp(self) -> Tensor:
        return self._weighted_total(self.per_token_logps)

    @property
    def mean_logp(self) -> Tensor:
        return self.logp / self.length

    @property
    def ref_logp(self) -> Tensor:
        if self.ref_per_token_logps is None:
            raise ValueError("This loss needs a reference model. Set `needs_reference = True` on its trainer.")
        return self._weighted_total(self.ref_per_token_logps)

    @property
    def log_ratio(self) -> Tensor:
        log_ratio = self.logp - self.ref_logp
        return log_ratio if self.divergence is None else self.divergence(log_ratio)

    def _weighted_total(self, values: Tensor) -> Tensor:
        return self.total(values if self.token_weights is None else values * self.token_weights)


@dataclass(frozen=True)
class Pairs:
    chosen: Answers
    rejected: Answers
    mean_chosen_length: float | None = None  # over the whole step, if these pairs are only a part of it

    @property
    def margin(self) -> Tensor:
        """The chosen answer's log-ratio to the reference, less the rejected one's."""
        return self.chosen.log_ratio - self.rejected.log_ratio

    @property
    def margin_per_token(self) -> Tensor:
        return self.chosen.log_ratio / self.chosen.length - self.rejected.log_ratio / self.rejected.length

    @property
    def mean_logp_margin(self) -> Tensor:
        """Needs no reference."""
        return self.chosen.mean_logp - self.rejected.mean_logp

    def with_both(self, **changes: Any) -> "Pairs":
        return replace(self, chosen=replace(self.chosen, **changes), rejected=replace(self.rejected, **changes))


@dataclass
class Running:
    """Statistics that a loss keeps from step to step. It updates them before it uses them, unless they are frozen."""

    mean: float = 0.0
    std: float = 0.0
    count: int = 0
    frozen: bool = False

    def standardise(self, values: Tensor, momentum: float) -> Tensor:
        values = values.detach()
        if not self.frozen:
            self.mean = momentum * self.mean + (1 - momentum) * values.mean().item()
            if len(values) > 1:  # a short last step may hold one pair
                self.std = momentum * self.std + (1 - momentum) * values.std().item()
        # At the first step the policy is the reference, and the spread is only rounding, which the split decides.
        return (values - self.mean) / max(self.std, 1e-4)

    def average_in(self, value: Tensor) -> float:
        if not self.frozen:
            self.mean, self.count = (self.mean * self.count + value.item()) / (self.count + 1), self.count + 1
        return self.mean
