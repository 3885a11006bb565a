"""A tree as the inputs of layers that read a row from left to right: convolutions and recurrent scans."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise
from math import ceil

import numpy as np
import torch

from trl_ext.engine.attention.spans import to_device
from trl_ext.engine.tree import Tree

CHUNK = 64  # scans work on chunks of this many tokens or more, so padding up to it is free


@dataclass(frozen=True)
class Segment:
    """Consecutive nodes with no fork among them."""

    first: int
    end: int
    parent: int | None  # the segment whose final state this one starts from
    depth: int
    is_leaf: bool


def segments_of(tree: Tree) -> list[Segment]:
    """Parents come before their children."""
    forks = {int(branch.path[branch.start - 1]) for branch in tree.branches if branch.start}
    segments: list[Segment] = []
    ending_at: dict[int, int] = {}
    for branch in tree.branches:
        first, end = int(branch.path[branch.start]), int(branch.path[-1]) + 1
        parent = ending_at[int(branch.path[branch.start - 1])] if branch.start else None
        cuts = sorted({first, end, *(fork + 1 for fork in forks if first <= fork < end)})
        for start, stop in pairwise(cuts):
            depth = 0 if parent is None else segments[parent].depth + 1
            segments.append(Segment(start, stop, parent, depth, is_leaf=stop - 1 not in forks))
            parent = ending_at[stop - 1] = len(segments) - 1
    return segments


class ScanBatches:
    """The segments as batches of right-padded rows. Those of one depth and of about one length share a batch.

    Args:
        zeros_keep_state: Whether a scan's state passes through inputs of zero unchanged. If not, a segment whose
            final state is needed cannot be padded.
    """

    def __init__(self, tree: Tree, zeros_keep_state: bool, device: torch.device) -> None:
        self.segments = segments_of(tree)
        by_kind = defaultdict(list)
        for number, segment in enumerate(self.segments):
            length, may_pad = segment.end - segment.first, zeros_keep_state or segment.is_leaf
            by_kind[segment.depth, may_pad, _size_class(length) if may_pad else length].append(number)
        self.members: list[list[int]] = [by_kind[kind] for kind in sorted(by_kind)]
        padding = len(tree.tokens)  # the index of a row of zeros, which is appended to the nodes
        batches = [self._nodes_of(members, padding) for members in self.members]
        self.shapes = [batch.shape for batch in batches]
        sources = np.concatenate([batch.ravel() for batch in batches])
        self.sources = to_device(sources, device)  # the node at each place of the batches
        self.places = to_device(np.argsort(sources, kind="stable")[:padding], device)  # the place of each node

    def _nodes_of(self, members: list[int], padding: int) -> np.ndarray:
        firsts, ends = np.array([(self.segments[number].first, self.segments[number].end) for number in members]).T
        nodes = firsts[:, None] + np.arange((ends - firsts).max())
        return np.where(nodes < ends[:, None], nodes, padding)


class Lookback:
    """One row in which each branch follows its `reach` nearest ancestors, or zeros where it has fewer."""

    def __init__(self, tree: Tree, reach: int, device: torch.device) -> None:
        parts, is_own = [], []
        for branch in tree.branches:
            padded = np.concatenate([np.full(reach, len(tree.tokens)), branch.path])
            parts.append(padded[branch.start :])
            is_own.append(np.arange(len(parts[-1])) >= reach)
        self.sources = to_device(np.concatenate(parts), device)
        self.places = to_device(np.flatnonzero(np.concatenate(is_own)), device)


def _size_class(length: int) -> int:
    """The length in chunks, rounded up to 1, 2, 3, 4, 6, 8, 12 and so on. At most a third of a batch is padding."""
    chunks = ceil(length / CHUNK)
    step = 2 ** max(0, chunks.bit_length() - 2)
    return ceil(chunks / step) * step
