"""The engine's output."""

from dataclasses import dataclass

from torch import Tensor

COLUMNS = 7
LOGPS, ENTROPIES, IS_TOP1, MEAN_LOGITS, LOG_SUM_SQ, DIVERGENCES, VALUES = range(COLUMNS)


@dataclass(frozen=True)
class Scores:
    """Float32 values for the scored tokens of some sequences, one sequence after the other.

    A column that was not asked for is zero. Of the statistics, only the entropy can have a gradient, on request.
    """

    table: Tensor  # [tokens, COLUMNS]; one tensor, so that one collective moves it
    lengths: list[int]  # scored tokens in each sequence
    router_loss: Tensor | None = None  # the load-balancing loss of a mixture of experts

    @property
    def logps(self) -> Tensor:
        return self.table[:, LOGPS]

    @property
    def entropies(self) -> Tensor:
        return self.table[:, ENTROPIES]

    @property
    def is_top1(self) -> Tensor:
        return self.table[:, IS_TOP1].detach()

    @property
    def mean_logits(self) -> Tensor:
        return self.table[:, MEAN_LOGITS].detach()

    @property
    def log_sum_sq(self) -> Tensor:
        """The log of the summed squared probabilities over the vocabulary."""
        return self.table[:, LOG_SUM_SQ].detach()

    @property
    def divergences(self) -> Tensor:
        """The divergence between this model's and a teacher's next-token distributions."""
        return self.table[:, DIVERGENCES]

    @property
    def values(self) -> Tensor:
        """A scalar head's output for the prefix before each scored token."""
        return self.table[:, VALUES]

    def by_sequence(self, values: Tensor) -> tuple[Tensor, ...]:
        return values.split(self.lengths)

    def detach(self) -> "Scores":
        return Scores(
            self.table.detach(), self.lengths, None if self.router_loss is None else self.router_loss.detach()
        )
