"""Decide which rows run together in one forward pass, and on which process."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from math import ceil, inf

import numpy as np

from trl_ext.engine.tree import depth_first, shared_length

Pack = list[int]  # row numbers


@dataclass(frozen=True)
class Plan:
    rounds: list[list[Pack]]  # a pack for each process in each round; one with nothing to do has an empty pack
    groups_are_whole: bool  # false if the rows of some group lie in different packs
    tokens: int  # how many tokens the model will compute, at most
    largest: int = 0  # the tokens in the largest pack of several rows, which a lower budget would split
    imbalance: float = 1.0  # the busiest process's cost over the mean


@dataclass(frozen=True)
class _Piece:
    """Rows that go into one pack together."""

    rows: Pack
    size: int
    extra: int  # its cost beyond its size
    longest: int
    alone: bool

    @property
    def cost(self) -> int:
        return self.size + self.extra


@dataclass(frozen=True)
class Packer:
    """Packs the rows of one step. It is deterministic, so that every process derives the same plan."""

    rows: list[np.ndarray]
    extras: list[int]  # what each row costs beyond its tokens, counted in tokens
    padded: bool  # a pack is a rectangle of padded rows, not a tree
    runs_alone: Callable[[np.ndarray], bool]

    def plan(
        self, groups: list[Pack], *, min_packs: int, target: int | None, budget: int | None, processes: int
    ) -> Plan:
        """Cut the step into packs of even cost: at least about `min_packs`, and near `target` tokens or under.

        A group stays whole unless it is over `budget`, which only a pack of one row may exceed.
        """
        pieces = [piece for group in groups for piece in self._split(group, budget)]
        fill = partial(self._fill, *self._line_up(pieces))
        whole = fill(None)
        for_target = ceil(sum(pack.size for pack in whole) / target) if target else 1
        count = ceil(max(min_packs, for_target, len(fill(budget))) / processes) * processes
        costs = range(sum(pack.cost for pack in whole))
        packs = fill(budget, bisect_left(costs, True, key=lambda cost: len(fill(budget, cost)) <= count))
        rounds, loads = _deal(packs, processes)
        largest = max((pack.size for pack in packs if len(pack.rows) > 1), default=0)
        tokens = sum(pack.size for pack in packs)
        return Plan(rounds, len(pieces) == len(groups), tokens, largest, max(loads) * processes / (sum(loads) or 1))

    def _split(self, group: Pack, budget: int | None) -> list[_Piece]:
        rows = [(number, self.rows[number]) for number in group]
        singles = [_Piece([n], len(row), self.extras[n], len(row), self.runs_alone(row)) for n, row in rows]
        return self._fill(*self._line_up(singles), budget)

    def _line_up(self, pieces: list[_Piece]) -> tuple[list[_Piece], list[int]]:
        """Put pieces that pack well next to each other, and say what each shares with the one before."""
        if self.padded:
            return sorted(pieces, key=lambda piece: piece.longest), [0] * len(pieces)
        firsts = [self.rows[piece.rows[0]] for piece in pieces]
        order = depth_first(firsts)
        shared = [shared_length(firsts[before], firsts[after]) for before, after in pairwise(order)]
        return [pieces[index] for index in order], [0, *shared]

    def _fill(self, pieces: list[_Piece], shared: list[int], budget: int | None, cost: float = inf) -> list[_Piece]:
        packs = pieces[:1]
        for piece, saved in zip(pieces[1:], shared[1:], strict=True):
            last = packs[-1]
            rows, longest = last.rows + piece.rows, max(last.longest, piece.longest)
            size = len(rows) * longest if self.padded else last.size + piece.size - saved
            joined = _Piece(rows, size, last.extra + piece.extra, longest, alone=False)
            if last.alone or piece.alone or size > (budget or inf) or joined.cost > cost:
                packs.append(piece)
            else:
                packs[-1] = joined
        return packs


def _deal(packs: list[_Piece], processes: int) -> tuple[list[list[Pack]], list[int]]:
    """Packs of like cost run in the same round, the dearest where the load is least. Returns the loads too."""
    packs = sorted(packs, key=lambda pack: -pack.cost)
    loads = [0] * processes
    rounds = []
    for first in range(0, len(packs), processes):
        hands: list[Pack] = [[] for _ in range(processes)]
        least_loaded = sorted(range(processes), key=loads.__getitem__)
        for process, pack in zip(least_loaded, packs[first : first + processes], strict=False):
            hands[process] = pack.rows
            loads[process] += pack.cost
        rounds.append(hands)
    return rounds, loads
