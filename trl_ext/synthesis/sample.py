from dataclasses import dataclass, field
from typing import Any


class Drop(Exception):
    """Raised to leave a sample out. Its message is the reason, which the data card counts."""


@dataclass(frozen=True)
class Sample:
    question: str
    answer: str
    # Where it comes from.
    file: str | None = None
    page: int | None = None
    passage: str | None = None
    image: str | None = None  # relative to `output_dir`
    dataset: str | None = None
    licence: str | None = None
    fit: float | None = None  # of its data set to the task, from 0 to 10
    # What stages have found.
    agreement: float | None = None
    solve_rate: float | None = None
    difficulty: str | None = None  # solved, learnable or unsolved
    right: str | None = None  # one right answer of the student's, and one wrong
    wrong: str | None = None
    rewritten: str | None = None  # harder or easier
    extra: dict[str, Any] = field(default_factory=dict)

    def known(self) -> dict[str, Any]:
        """The fields that are set."""
        return {name: value for name, value in vars(self).items() if value not in (None, {})}
