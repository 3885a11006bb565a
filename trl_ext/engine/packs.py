"""Decide which rows run together in one forward pass, and on which process."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from math import ceil

import numpy as np

from trl_ext.engine.tree import depth_first, shared_length

Pack = list[int]  # row numbers


@dataclass(frozen=True)
class Plan:
    rounds: list[list[Pack]]  # a pack for each process in each round; one with nothing to do has an empty pack
    groups_are_whole: bool  # false if the rows of some group lie in different packs
    tokens: int  # how many tokens the model will compute, at most


@dataclass(frozen=True)
class _Piece:
    """Rows that go into one pack together."""

    rows: Pack
    size: int
    longest: int
    alone: bool


@dataclass(frozen=True)
class Packer:
    """Packs the rows of one step. It is deterministic, so that every process derives the same plan."""

    rows: list[np.ndarray]
    padded: bool  # a pack is a rectangle of padded rows, not a tree
    runs_alone: Callable[[np.ndarray], bool]

    def plan(
        self, groups: list[Pack], *, min_packs: int, target: int | None, budget: int | None, processes: int
    ) -> Plan:
        """Cut the step into packs of even size: at least about `min_packs`, and near `target` tokens or under.

        A group stays whole unless it is over `budget`, which only a pack of one row may exceed.
        """
        pieces = [piece for group in groups for piece in self._split(group, budget)]
        groups_are_whole = len(pieces) == len(groups)
        pieces, shared = self._line_up(pieces)
        total = sum(size for _, size in self._fill(pieces, shared, limit=None))
        count = max(min_packs, ceil(total / target) if target else 1, len(self._fill(pieces, shared, budget)))
        count = ceil(count / processes) * processes
        limit = bisect_left(range(total), True, key=lambda limit: len(self._fill(pieces, shared, limit)) <= count)
        packs = self._fill(pieces, shared, limit)
        return Plan(_deal(packs, processes), groups_are_whole, sum(size for _, size in packs))

    def _split(self, group: Pack, budget: int | None) -> list[_Piece]:
        rows = [(number, self.rows[number]) for number in group]
        singles = [_Piece([number], len(row), len(row), self.runs_alone(row)) for number, row in rows]
        return [
            _Piece(pack, size, max(len(self.rows[number]) for number in pack), self.runs_alone(self.rows[pack[0]]))
            for pack, size in self._fill(*self._line_up(singles), budget)
        ]

    def _line_up(self, pieces: list[_Piece]) -> tuple[list[_Piece], list[int]]:
        """Put pieces that pack well next to each other, and say what each shares with the one before."""
        if self.padded:
            return sorted(pieces, key=lambda piece: piece.longest), [0] * len(pieces)
        firsts = [self.rows[piece.rows[0]] for piece in pieces]
        order = depth_first(firsts)
        shared = [shared_length(firsts[before], firsts[after]) for before, after in pairwise(order)]
        return [pieces[index] for index in order], [0, *shared]

    def _fill(self, pieces: list[_Piece], shared: list[int], limit: int | None) -> list[tuple[Pack, int]]:
        packs: list[Pack] = []
        sizes: list[int] = []
        is_open = False
        for piece, saved in zip(pieces, shared, strict=True):
            if is_open and not piece.alone:
                rows = len(packs[-1]) + len(piece.rows)
                size = rows * piece.longest if self.padded else sizes[-1] + piece.size - saved
                if limit is None or size <= limit:
                    packs[-1] += piece.rows
                    sizes[-1] = size
                    continue
            packs.append(list(piece.rows))
            sizes.append(piece.size)
            is_open = not piece.alone
        return list(zip(packs, sizes, strict=True))


def _deal(packs: list[tuple[Pack, int]], processes: int) -> list[list[Pack]]:
    """Packs of like size run in the same round, the largest on the process that has done least."""
    packs = sorted(packs, key=lambda pack: -pack[1])
    loads = [0] * processes
    rounds = []
    for first in range(0, len(packs), processes):
        hands: list[Pack] = [[] for _ in range(processes)]
        least_loaded = sorted(range(processes), key=loads.__getitem__)
        for process, (pack, size) in zip(least_loaded, packs[first : first + processes], strict=False):
            hands[process] = pack
            loads[process] += size
        rounds.append(hands)
    return rounds
