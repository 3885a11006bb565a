"""What a policy loss is computed from."""

from dataclasses import dataclass

import torch
from torch import Tensor

from trl_ext.objectives.primitives import LARGEST_EXPONENT

LARGEST_SEQUENCE_EXPONENT = 10
AGGREGATIONS = ("token_mean", "token_sum", "seq_mean_token_mean", "seq_mean_token_sum", "seq_mean_token_sum_norm")


@dataclass(frozen=True)
class Samples:
    """Per-token values of sampled answers, each [answers, tokens]. Masked positions are set to 0."""

    logps: Tensor
    mask: Tensor
    advantages: Tensor
    old_logps: Tensor  # the policy's, when the round began
    ref_logps: Tensor | None = None
    rollout_logps: Tensor | None = None  # those that the generator reported
    entropies: Tensor | None = None
    per_sequence: bool = False  # each token's ratio is the geometric mean of its answer's

    def __post_init__(self) -> None:
        mask = self.mask.bool()
        for name, values in vars(self).items():
            if isinstance(values, Tensor):
                object.__setattr__(self, name, mask if name == "mask" else torch.where(mask, values, 0))

    @property
    def log_ratio(self) -> Tensor:
        return clamped(self.logps - self.old_logps)

    @property
    def ratio(self) -> Tensor:
        if not self.per_sequence:
            return self.log_ratio.exp()
        # GSPO-token: the value is the answer's ratio and the gradient the token's, so advantages may vary by token.
        exponent = row_mean(self.log_ratio, self.mask).detach() + self.logps - self.logps.detach()
        return exponent.clamp(max=LARGEST_SEQUENCE_EXPONENT).exp()


def clamped(exponents: Tensor) -> Tensor:
    return exponents.clamp(-LARGEST_EXPONENT, LARGEST_EXPONENT)


def row_sum(values: Tensor, mask: Tensor) -> Tensor:
    return torch.where(mask, values, 0).sum(-1, keepdim=True)


def row_mean(values: Tensor, mask: Tensor) -> Tensor:
    return row_sum(values, mask) / mask.sum(-1, keepdim=True).clamp(min=1)


def token_mean(values: Tensor, mask: Tensor) -> Tensor:
    return torch.where(mask, values, 0).sum() / mask.sum().clamp(min=1)


def token_weights(mask: Tensor, aggregation: str, max_length: int | None = None) -> Tensor:
    """Each token's weight in the loss. Computed over a whole step, these make the loss independent of its split."""
    return mask.double() * row_weights(mask.sum(-1, keepdim=True), aggregation, max_length)


def row_weights(lengths: Tensor, aggregation: str, max_length: int | None = None) -> Tensor:
    """The weight of any one token of each row, from the number of tokens that count in each."""
    lengths = lengths.double()
    rows = (lengths > 0).sum()
    divisors = {
        "token_mean": lengths.sum(),
        "token_sum": torch.ones_like(rows),
        "seq_mean_token_mean": rows * lengths,
        "seq_mean_token_sum": rows,
        **({"seq_mean_token_sum_norm": rows * max_length} if max_length else {}),
    }
    return torch.ones_like(lengths) / divisors[aggregation].clamp(min=1)
