"""Counts over the encoded rows of a data set."""

from collections import Counter
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from trl_ext.data.problems import count_rows
from trl_ext.errors import logger

if TYPE_CHECKING:
    from trl_ext.data.encoding import EncodedRow


@dataclass
class DataSummary:
    rows: int = 0  # kept
    tokens: int = 0
    scored_tokens: int = 0
    rows_cut: int = 0
    tokens_cut: int = 0
    notes: Counter[str] = field(default_factory=Counter)

    def __post_init__(self) -> None:
        self.notes = Counter(self.notes)

    def __add__(self, other: "DataSummary") -> "DataSummary":
        return DataSummary(**{name: value + getattr(other, name) for name, value in vars(self).items()})

    def add(self, row: "EncodedRow") -> None:
        self.rows += 1
        self.tokens += sum(map(len, row.sequences))
        self.scored_tokens += sum(sequence.num_scored for sequence in row.sequences)
        self.rows_cut += row.tokens_cut > 0
        self.tokens_cut += row.tokens_cut
        for note in row.notes:
            self.notes[note] += 1

    def warn(self, source: str) -> None:
        for note, count in self.notes.items():
            logger.warning(f"In {count_rows(count)} of {source}, {note}.")
