"""What a preference loss is computed from."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Answers:
    """Per-token values of some answers, each [answers, tokens]. Whatever stands at masked positions is ignored."""

    per_token_logps: Tensor
    mask: Tensor
    ref_per_token_logps: Tensor | None = None

    def total(self, values: Tensor) -> Tensor:
        return torch.where(self.mask.bool(), values, 0).sum(-1)

    @property
    def logp(self) -> Tensor:
        return self.total(self.per_token_logps)

    @property
    def ref_logp(self) -> Tensor:
        if self.ref_per_token_logps is None:
            raise ValueError("This loss needs a reference model. Set `needs_reference = True` on its trainer.")
        return self.total(self.ref_per_token_logps)

    @property
    def log_ratio(self) -> Tensor:
        return self.logp - self.ref_logp


@dataclass(frozen=True)
class Pairs:
    chosen: Answers
    rejected: Answers

    @property
    def margin(self) -> Tensor:
        """The chosen answer's log-ratio to the reference, less the rejected one's."""
        return self.chosen.log_ratio - self.rejected.log_ratio
