"""Fold token rows into a prefix tree, laid out flat."""

from dataclasses import dataclass

import numpy as np

from trl_ext.sequences import common_prefix_length

# Shorter prefixes are not shared. A branch must gather its keys and cannot use the plain causal kernel, which costs
# more than a few tokens save.
MIN_SHARED_PREFIX = 8


@dataclass(frozen=True)
class Branch:
    """The nodes that one row adds to the tree. They follow those of the previous branch."""

    path: np.ndarray  # the node at each position of the row
    start: int  # the first position that no earlier row holds


@dataclass(frozen=True)
class Tree:
    """Each distinct prefix of the rows is one node. Several roots may stand side by side."""

    tokens: np.ndarray  # [nodes]
    positions: np.ndarray  # [nodes], each token's position in its own row
    branches: list[Branch]
    paths: list[np.ndarray]  # for each row, in the order given, its nodes


def shared_length(first: np.ndarray, second: np.ndarray) -> int:
    length = common_prefix_length(first, second)
    return length if length >= MIN_SHARED_PREFIX else 0


def depth_first(rows: list[np.ndarray]) -> list[int]:
    """An order in which no earlier row shares more with a row than the one just before it."""
    return sorted(range(len(rows)), key=lambda index: rows[index].tobytes())


def fold(rows: list[np.ndarray]) -> Tree:
    """Merge the rows' shared prefixes, and number the nodes depth first."""
    tokens, positions, branches = [], [], []
    paths = [np.empty(0, dtype=np.int64)] * len(rows)
    previous_row, previous_path, size = rows[0][:0], paths[0], 0
    for index in depth_first(rows):
        row = rows[index]
        start = shared_length(previous_row, row)
        added = len(row) - start
        paths[index] = np.concatenate([previous_path[:start], np.arange(size, size + added)])
        if added:
            tokens.append(row[start:])
            positions.append(np.arange(start, len(row)))
            branches.append(Branch(paths[index], start))
        previous_row, previous_path, size = row, paths[index], size + added
    return Tree(np.concatenate(tokens), np.concatenate(positions), branches, paths)
