"""What a trainer's loss is given."""

from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from trl_ext.engine import Scores
from trl_ext.sequences import Example, TokenSequence, sequences_of


@dataclass(frozen=True)
class Batch:
    """Some or all of a step's examples, scored."""

    examples: list[Example]
    scores: Scores
    reference: Tensor | None  # log-probs, aligned with `scores.logps`
    step: "Step"  # for normalisers, which are taken over the whole step

    @property
    def numbers(self) -> Tensor:
        """What the rows hold for the loss beside their tokens: [numbers in a row, examples]."""
        return self.scores.table.new_tensor([example.numbers for example in self.examples]).T

    def from_source(self, source: str) -> "Batch":
        """Of a whole step, the examples of one source in a mixture, as a step of their own."""
        groups = zip(self.examples, self.step.groups, strict=True)
        numbers = [number for example, group in groups if example.source == source for number in group]
        step = Step([example for example in self.examples if example.source == source])
        step.reference = None if self.reference is None else self.step.pick(self.reference, numbers)
        return step.batch(Scores(self.step.pick(self.scores.table, numbers), step.lengths))


class Step:
    """The examples of one optimiser step on all processes. Their sequences are numbered in order."""

    def __init__(self, examples: list[Example]) -> None:
        self.examples = examples
        self.sequences: list[TokenSequence] = sequences_of(examples)
        self.lengths = [sequence.num_scored for sequence in self.sequences]
        self.num_scored = sum(self.lengths)
        self.reference: Tensor | None = None
        bounds = accumulate((len(example.sequences) for example in examples), initial=0)
        self.groups = [list(range(start, end)) for start, end in pairwise(bounds)]
        self._owners = [owner for owner, group in enumerate(self.groups) for _ in group]

    def pick(self, values: Tensor, numbers: list[int]) -> Tensor:
        """From values for all scored tokens, those of some sequences."""
        parts = values.split(self.lengths)
        return torch.cat([parts[number] for number in numbers])

    def batch(self, scores: Scores, numbers: list[int] | None = None) -> Batch:
        if numbers is None:
            return Batch(self.examples, scores, self.reference, self)
        examples = [self.examples[owner] for owner in dict.fromkeys(self._owners[number] for number in numbers)]
        return Batch(examples, scores, None if self.reference is None else self.pick(self.reference, numbers), self)
