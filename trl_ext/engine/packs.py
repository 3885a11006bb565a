"""Decide which rows run together in one forward pass, and on which process."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import ceil

import numpy as np

from trl_ext.engine.tree import depth_first, shared_length

Pack = list[int]  # row numbers


@dataclass(frozen=True)
class Plan:
    micro_steps: list[list[Pack]]  # each has one pack per process, which is empty if that process has nothing to do
    groups_are_whole: bool  # false if the rows of some group lie in different packs
    tokens: int  # how many tokens the model will compute, at most
    largest: int = 0  # the tokens in the largest pack of several rows, which a lower budget would split
    imbalance: float = 1.0  # the busiest process's cost over the mean
    peaks: Sequence[tuple[int, int]] = ()  # per micro-step, the most tokens of any pack: with and without sharing


@dataclass(frozen=True)
class Packer:
    """Packs the rows of one step. It is deterministic, so that every process derives the same plan."""

    rows: list[np.ndarray]
    extras: Sequence[int] | np.ndarray  # what each row costs beyond its tokens, counted in tokens
    padded: bool  # a pack is a rectangle of padded rows, not a tree
    runs_alone: Callable[[np.ndarray], bool]

    def plan(
        self, groups: list[Pack], *, min_packs: int, target: int | None, budget: int | None, processes: int
    ) -> Plan:
        """Cut the step into packs of even cost: at least about `min_packs`, and near `target` tokens or under.

        A group stays whole unless it is over `budget`, which only a pack of one row may exceed.
        """
        lengths = np.array([len(row) for row in self.rows])
        ranks = lengths if self.padded else np.argsort(depth_first(self.rows))
        rows = self._line_of_rows(groups, lengths, ranks)
        pieces = self._line_of_pieces(rows, rows.cut(budget), ranks)
        whole = pieces.cut(None)
        for_target = ceil(pieces.sizes(whole[:-1], whole[1:]).sum() / target) if target else 1
        count = ceil(max(min_packs, for_target, len(pieces.cut(budget)) - 1) / processes) * processes
        most = int(pieces.costs(whole[:-1], whole[1:]).sum())
        cost = bisect_left(range(most), True, key=lambda cost: len(pieces.cut(budget, cost)) - 1 <= count)
        bounds = pieces.cut(budget, cost)
        packs, sizes = pieces.packs(bounds), pieces.sizes(bounds[:-1], bounds[1:]).tolist()
        dealt, loads = _deal(pieces.costs(bounds[:-1], bounds[1:]).tolist(), processes)
        micro_steps = [[[] if index is None else packs[index] for index in packs_by_rank] for packs_by_rank in dealt]
        unshared = np.add.reduceat(lengths[pieces.numbers], np.cumsum([0, *map(len, packs[:-1])])).tolist()
        in_micro_steps = ([index for index in packs_by_rank if index is not None] for packs_by_rank in dealt)
        peaks = [(max(sizes[index] for index in own), max(unshared[index] for index in own)) for own in in_micro_steps]
        largest = max((size for pack, size in zip(packs, sizes, strict=True) if len(pack) > 1), default=0)
        imbalance = max(loads) * processes / (sum(loads) or 1)
        return Plan(micro_steps, len(pieces) == len(groups), sum(sizes), largest, imbalance, peaks)

    def _line_of_rows(self, groups: list[Pack], lengths: np.ndarray, ranks: np.ndarray) -> "_Line":
        """Group after group, each in the order of `ranks`, with a wall between any two."""
        numbers = np.array([number for group in groups for number in group])
        owners = np.repeat(np.arange(len(groups)), [len(group) for group in groups])
        numbers = numbers[np.lexsort((ranks[numbers], owners))]
        alone = np.array([self.runs_alone(row) for row in self.rows])[numbers]
        walls = np.append(True, (owners[1:] != owners[:-1]) | alone[1:] | alone[:-1])
        return _Line(
            self.padded,
            numbers,
            counts=np.ones_like(numbers),
            tokens=lengths[numbers],
            saved=self._saved(numbers, walls),
            extras=np.asarray(self.extras)[numbers],
            longest=lengths[numbers],
            alone=alone,
            walls=walls,
        )

    def _line_of_pieces(self, rows: "_Line", bounds: np.ndarray, ranks: np.ndarray) -> "_Line":
        """The runs of `rows` between `bounds`, with those that pack well next to each other."""
        leaders = rows.numbers[bounds[1:] - 1 if self.padded else bounds[:-1]]
        order = np.argsort(ranks[leaders], kind="stable")
        starts, ends = bounds[:-1][order], bounds[1:][order]
        counts, alone = ends - starts, rows.alone[starts]
        walls = np.append(True, alone[1:] | alone[:-1])
        places = np.arange(counts.sum()) + np.repeat(ends - counts.cumsum(), counts)
        sizes = rows.sizes(starts, ends)
        return _Line(
            self.padded,
            rows.numbers[places],
            counts,
            tokens=sizes,
            saved=self._saved(leaders[order], walls),
            extras=rows.costs(starts, ends) - sizes,
            longest=rows.longest[ends - 1],
            alone=alone,
            walls=walls,
        )

    def _saved(self, numbers: np.ndarray, walls: np.ndarray) -> np.ndarray:
        """What each of these rows shares with the one before."""
        saved = np.zeros(len(numbers), dtype=np.int64)
        if not self.padded:
            (joins,) = (~walls).nonzero()
            neighbours = zip(numbers[joins - 1].tolist(), numbers[joins].tolist(), strict=True)
            saved[joins] = [shared_length(self.rows[before], self.rows[after]) for before, after in neighbours]
        return saved


@dataclass
class _Line:
    """Pieces in a line. A piece is some rows that go into one pack together, and a pack is a run of pieces.

    All arrays but the first have a value for each piece. Runs are measured from running totals, many at once.
    """

    padded: bool  # the pieces between two walls are then sorted by `longest`
    numbers: np.ndarray  # the rows of all pieces
    counts: np.ndarray  # of rows
    tokens: np.ndarray
    saved: np.ndarray  # the tokens that it shares with the piece before
    extras: np.ndarray
    longest: np.ndarray
    alone: np.ndarray
    walls: np.ndarray  # whether a pack must begin with it

    def __post_init__(self) -> None:
        self._counts, self._tokens, self._extras = (
            np.append(0, values.cumsum()) for values in (self.counts, self.tokens - self.saved, self.extras)
        )
        walls = np.append(self.walls.nonzero()[0], len(self))
        self._next_wall = walls[self.walls.cumsum()]

    def __len__(self) -> int:
        return len(self.counts)

    def sizes(self, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        if self.padded:
            return (self._counts[ends] - self._counts[starts]) * self.longest[ends - 1]
        return self._tokens[ends] - self._tokens[starts] + self.saved[starts]

    def costs(self, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        return self.sizes(starts, ends) + self._extras[ends] - self._extras[starts]

    def cut(self, budget: int | None, cost: int | None = None) -> np.ndarray:
        """The bounds of the packs, when each takes all the pieces that it can, and at least one."""
        starts, ends = np.arange(len(self)), self._next_wall
        if budget:
            ends = np.minimum(ends, self._reach(budget, with_extras=False))
        if cost is not None:
            ends = np.minimum(ends, self._reach(cost, with_extras=True))
        following, bounds = np.maximum(ends, starts + 1).tolist(), [0]
        while bounds[-1] < len(following):
            bounds.append(following[bounds[-1]])
        return np.array(bounds)

    def packs(self, bounds: np.ndarray) -> list[Pack]:
        numbers = self.numbers.tolist()
        return [numbers[start:end] for start, end in pairwise(self._counts[bounds].tolist())]

    def _reach(self, limit: int, with_extras: bool) -> np.ndarray:
        """For each piece, the end of the longest run from it that stays within `limit`."""
        if not self.padded:
            totals = self._tokens + self._extras if with_extras else self._tokens
            return np.searchsorted(totals, totals[:-1] - self.saved + limit, side="right") - 1
        measure = self.costs if with_extras else self.sizes
        starts = ends = np.arange(len(self))
        for power in reversed(range(len(self).bit_length())):  # a binary search from all starts together
            further = np.minimum(ends + 2**power, self._next_wall)
            ends = np.where(measure(starts, further) <= limit, further, ends)
        return ends


def _deal(costs: list[int], processes: int) -> tuple[list[list[int | None]], list[int]]:
    """Packs of like cost run in the same micro-step, the dearest where the load is least. Returns the loads too."""
    order = sorted(range(len(costs)), key=lambda index: -costs[index])
    loads = [0] * processes
    micro_steps = []
    for first in range(0, len(costs), processes):
        packs_by_rank: list[int | None] = [None] * processes
        least_loaded = sorted(range(processes), key=loads.__getitem__)
        for process, index in zip(least_loaded, order[first : first + processes], strict=False):
            packs_by_rank[process] = index
            loads[process] += costs[index]
        micro_steps.append(packs_by_rank)
    return micro_steps, loads
