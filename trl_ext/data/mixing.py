"""Train on several data sets at once."""

import heapq
import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, count, islice
from pathlib import Path
from typing import Any

import numpy as np

from trl_ext.data.interface import FixedData
from trl_ext.data.sources import Source, as_source
from trl_ext.data.summary import DataSummary
from trl_ext.errors import InputError
from trl_ext.sequences import Example

STRATEGIES = ("exact", "random")


@dataclass(frozen=True)
class Mixture:
    sources: dict[str, Source]
    weights: tuple[float, ...] | None = None
    strategy: str = "exact"


def mix(
    datasets: Mapping[str, Any] | Sequence[Any], weights: Sequence[float] | None = None, strategy: str = "exact"
) -> Mixture:
    """Join data sets into one `train_dataset`, with each one's rows and loss in the metrics.

    Args:
        datasets: Whatever a trainer takes as a data set, in a list or by name.
        weights: Each one's share of the rows of a step. Without them, every row comes once an epoch.
        strategy: `exact` holds each step as close to the shares as whole rows allow; `random` draws each row's source.
    """
    if isinstance(datasets, str) or not datasets:
        raise InputError("`mix` takes a list or a dict of data sets.")
    if isinstance(datasets, Mapping):
        sources = {name: as_source(dataset, name) for name, dataset in datasets.items()}
    else:
        sources = _named([as_source(dataset, f"dataset_{number}") for number, dataset in enumerate(datasets, 1)])
    if strategy not in STRATEGIES:
        raise InputError(f"The mixing strategy must be one of {', '.join(STRATEGIES)}, not {strategy!r}.")
    if weights is None:
        if strategy == "random" or any(source.is_stream for source in sources.values()):
            raise InputError("Drawing at random, or from streams, needs a weight for each data set.")
    elif len(weights) != len(sources) or not all(
        isinstance(weight, int | float) and 0 < weight < math.inf for weight in weights
    ):
        raise InputError(f"Give one positive weight for each of the {len(sources)} data sets, not {weights}.")
    return Mixture(sources, None if weights is None else tuple(weights), strategy)


def _named(sources: list[Source]) -> dict[str, Source]:
    names = [Path(source.name).name.partition(".")[0] or "data" for source in sources]
    repeats = Counter(names)
    return {
        f"{name}_{number}" if repeats[name] > 1 else name: source
        for number, (name, source) in enumerate(zip(names, sources, strict=True), 1)
    }


@dataclass
class _Mixed:
    """The order of rows depends on the seed alone, so it is the same on any number of processes and after a restart."""

    parts: dict[str, Any]
    mixture: Mixture
    seed: int
    shuffle: bool

    @property
    def summary(self) -> DataSummary:
        return sum((part.summary for part in self.parts.values()), DataSummary())

    @property
    def conversational(self) -> bool:
        return any(part.conversational for part in self.parts.values())

    @property
    def fingerprint(self) -> dict[str, Any]:
        fingerprints = {name: part.fingerprint for name, part in self.parts.items()}
        return {"sources": fingerprints, "weights": list(self.mixture.weights or ()), "strategy": self.mixture.strategy}

    def _source_order(self) -> Iterator[int]:
        """The index of the source that each row comes from, without end."""
        weights = self.mixture.weights
        assert weights is not None
        if self.mixture.strategy == "random":
            rng = np.random.default_rng([self.seed, len(weights)])
            while True:
                yield from rng.choice(len(weights), 1024, p=np.divide(weights, sum(weights))).tolist()
        # A source's k-th row is due at (k + 1/2) / weight, which spreads each source evenly (Webster's method).
        due = sorted((0.5 / weight, source, 0) for source, weight in enumerate(weights))
        while True:
            _, source, taken = due[0]
            heapq.heapreplace(due, ((taken + 1.5) / weights[source], source, taken + 1))
            yield source

    def _indices(self, source: int, size: int) -> Iterator[int]:
        """An endless order of one source's rows, in which no row repeats before all have been used."""
        for cycle in count():
            rng = np.random.default_rng([self.seed, source, cycle + 1])
            yield from rng.permutation(size).tolist() if self.shuffle else range(size)


@dataclass
class MixedData(_Mixed):
    """The parts' examples by index, one part after the other."""

    def __post_init__(self) -> None:
        self._names = list(self.parts)
        self._starts = list(accumulate((len(part) for part in self.parts.values()), initial=0))

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Example:
        source = bisect_right(self._starts, range(len(self))[index]) - 1
        name = self._names[source]
        return replace(self.parts[name][index - self._starts[source]], source=name)

    def draws(self, start: int, end: int) -> list[int]:
        """A stretch of the endless order of a weighted mixture."""
        indices = [self._indices(source, len(part)) for source, part in enumerate(self.parts.values())]
        draws = (self._starts[source] + next(indices[source]) for source in self._source_order())
        return list(islice(draws, start, end))


class MixedStream(_Mixed):
    """An endless mixture in which at least one part is a stream. A part that runs out starts again."""

    def set_epoch(self, epoch: int) -> None:
        pass

    def __iter__(self) -> Iterator[Example]:
        parts = [self._examples(source, name) for source, name in enumerate(self.parts)]
        return (next(parts[source]) for source in self._source_order())

    def _examples(self, source: int, name: str) -> Iterator[Example]:
        part = self.parts[name]
        if isinstance(part, FixedData):
            yield from (replace(part[index], source=name) for index in self._indices(source, len(part)))
        else:
            for epoch in count():
                part.set_epoch(epoch)
                yield from (replace(example, source=name) for example in part)
