"""Counts over the encoded rows of a data set."""

from collections import Counter
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from trl_ext.data.problems import count_rows
from trl_ext.errors import logger, printable

if TYPE_CHECKING:
    from trl_ext.data.encoding import EncodedRow


@dataclass
class DataSummary:
    rows: int = 0  # kept. A logged episode is one.
    tokens: int = 0
    scored_tokens: int = 0
    rows_cut: int = 0
    tokens_cut: int = 0
    later_calls: int = 0  # of logged episodes, after the first of each
    notes: Counter[str] = field(default_factory=Counter)
    first_noted: dict[str, str] = field(default_factory=dict)  # the first row that has each note

    def __post_init__(self) -> None:
        self.notes = Counter(self.notes)

    @property
    def lines(self) -> int:
        """The rows as the source has them, which is how bad ones are counted."""
        return self.rows + self.later_calls

    def __add__(self, other: "DataSummary") -> "DataSummary":
        sums = {name: value + getattr(other, name) for name, value in vars(self).items() if name != "first_noted"}
        return DataSummary(**sums, first_noted=other.first_noted | self.first_noted)

    def add(self, row: "EncodedRow") -> None:
        self.rows += 1
        self.later_calls += row.calls - 1
        self.tokens += sum(map(len, row.sequences))
        self.scored_tokens += sum(sequence.num_scored for sequence in row.sequences)
        self.rows_cut += row.tokens_cut > 0
        self.tokens_cut += row.tokens_cut
        for note in row.notes:
            self.notes[note] += 1
            self.first_noted.setdefault(note, row.where)

    def warn(self, source: str) -> None:
        for note, count in self.notes.items():
            first = f" The first is {self.first_noted[note]}." if note in self.first_noted else ""
            logger.warning(printable(f"In {count_rows(count)} of {source}, {note}.{first}"))
