"""Show tokenised rows as TRL does, which is how people check their loss masks, and what a collator reads."""

from collections.abc import Callable, ItemsView, Iterable, Iterator, KeysView
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from trl_ext.data.collation import IGNORED, Inputs
from trl_ext.data.lists import scores_of
from trl_ext.sequences import END, Example, TokenSequence

Collate = Callable[[list[Example]], Inputs]
Columns = Callable[[Example], dict[str, Any]]

DATASET_METHODS = ("map", "filter", "select", "select_columns", "shuffle", "take", "features", "to_pandas", "to_list")


class ShownRow(dict[str, Any]):
    """An example's columns. It has the example's attributes too."""

    def __init__(self, example: Example, columns: Columns) -> None:
        super().__init__(columns(example))
        vars(self).update(vars(example))


class Rows:
    """A view of prepared data that is iterated as a `datasets.IterableDataset` is."""

    def __init__(self, data: Any, task: str) -> None:
        self.data, self._columns = data, COLUMNS.get(task, _with_labels)
        self._is_by_call = task == "unpaired"  # such a row has room for one answer

    def __iter__(self) -> Iterator[ShownRow]:
        examples = single_answers(self.data) if self._is_by_call else self.data
        return (ShownRow(example, self._columns) for example in examples)

    @property
    def column_names(self) -> list[str]:
        return list(next(iter(self)))


class Table(Rows):
    """A view that is also indexed as a `datasets.Dataset` is: by row, by slice or by column."""

    def __len__(self) -> int:
        return len(self._examples)

    def __iter__(self) -> Iterator[ShownRow]:
        return (ShownRow(self._examples[index], self._columns) for index in range(len(self)))

    def __getitem__(self, key: int | slice | str) -> Any:
        if isinstance(key, str):
            return [row[key] for row in self]
        if isinstance(key, slice):
            rows = [self[index] for index in range(len(self))[key]]
            return {name: [row[name] for row in rows] for name in self.column_names}
        return ShownRow(self._examples[range(len(self))[key]], self._columns)

    def __getattr__(self, name: str) -> Any:
        """The `DATASET_METHODS` are those of a copy of the rows."""
        from datasets import Dataset

        if name not in DATASET_METHODS:
            raise AttributeError(f"The tokenised rows have no `{name}`. `.select(range(len(rows)))` gives a Dataset.")
        return getattr(Dataset.from_list([dict(row) for row in self]), name)

    def __repr__(self) -> str:
        return f"Table(features={self.column_names}, num_rows={len(self)})"

    @property
    def num_rows(self) -> int:
        return len(self)

    @cached_property
    def _examples(self) -> Any:
        if not (self._is_by_call and self.data.summary.later_calls):
            return self.data
        return list(single_answers(self.data[index] for index in range(len(self.data))))


class MicroBatch(list[Example]):
    """Examples. Indexed by a name, it gives what the collator makes of them."""

    def __init__(self, examples: list[Example], collate: Collate) -> None:
        super().__init__(examples)
        self._collate = collate

    def __getitem__(self, key: Any) -> Any:
        return self._batch[key] if isinstance(key, str) else super().__getitem__(key)

    def __contains__(self, key: object) -> bool:
        return key in self._batch if isinstance(key, str) else super().__contains__(key)

    def get(self, name: str, default: Any = None) -> Any:
        return self._batch.get(name, default)

    def keys(self) -> KeysView[str]:
        return self._batch.keys()

    def items(self) -> ItemsView[str, Any]:
        return self._batch.items()

    @cached_property
    def _batch(self) -> Inputs:
        return self._collate(self)


def single_answers(examples: Iterable[Example]) -> Iterator[Example]:
    """An example for each call of a logged episode."""
    return (replace(example, sequences=(sequence,)) for example in examples for sequence in example.sequences)


def rows_for_collator(example: Example, task: str) -> list[dict[str, Any]]:
    """The sequences of a block or of a conversation are separate rows, so that no collator joins them."""
    columns = example.fields or {}
    if task in COLUMNS:
        return [columns | COLUMNS[task](example)]
    return [columns | {"input_ids": _tokens(sequence), "labels": _labels(sequence)} for sequence in example.sequences]


def _tokens(sequence: TokenSequence) -> list[int]:
    return sequence.tokens[sequence.tokens != END].tolist()


def _labels(sequence: TokenSequence) -> list[int]:
    return np.where(sequence.scored, sequence.tokens, IGNORED)[sequence.tokens != END].tolist()


def _with_labels(example: Example) -> dict[str, Any]:
    """A block of packed rows has several sequences, and so has a conversation whose template rewrites its turns."""
    return {
        "input_ids": [token for sequence in example.sequences for token in _tokens(sequence)],
        "labels": [label for sequence in example.sequences for label in _labels(sequence)],
        "seq_lengths": [len(sequence) for sequence in example.sequences],
    }


def _as_pair(example: Example) -> dict[str, Any]:
    chosen, rejected = map(_tokens, example.sequences)
    start = min(int(sequence.scored_positions[0]) for sequence in example.sequences)
    return {"prompt_ids": chosen[:start], "chosen_ids": chosen[start:], "rejected_ids": rejected[start:]}


def _as_ranked(example: Example) -> dict[str, Any]:
    texts = {"chosen_ids": _tokens(example.sequences[0]), "rejected_ids": _tokens(example.sequences[-1])}
    return texts | {"margin": example.numbers[0]}


def _as_list(example: Example) -> dict[str, Any]:
    texts = list(map(_tokens, example.sequences))
    start = min(int(sequence.scored_positions[0]) for sequence in example.sequences)
    answers = [text[start:] for text in texts]
    return {"prompt_ids": texts[0][:start], "completions_ids": answers, "scores": list(scores_of(example))}


def _as_list_of_texts(example: Example) -> dict[str, Any]:
    return {"completions_ids": list(map(_tokens, example.sequences)), "scores": list(scores_of(example))}


def _as_unpaired(example: Example) -> dict[str, Any]:
    tokens, start = _tokens(example.sequences[0]), int(example.sequences[0].scored_positions[0])
    return {"prompt_ids": tokens[:start], "completion_ids": tokens[start:], "label": bool(example.numbers[0])}


def _as_prompt(example: Example) -> dict[str, Any]:
    return (example.fields or {}) | {"prompt_ids": _tokens(example.sequences[0])}


COLUMNS: dict[str, Columns] = {
    "preference": _as_pair,
    "ranking": _as_ranked,
    "preference lists": _as_list,
    "ranking lists": _as_list_of_texts,
    "unpaired": _as_unpaired,
    "prompt": _as_prompt,
}
