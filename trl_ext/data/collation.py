"""Padded batches in TRL's form: made from examples, and taken apart into examples again.

A batch of pairs has all the chosen answers first, and then all the rejected ones.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from trl_ext.errors import InputError
from trl_ext.sequences import END, Example, TokenSequence, sequences_of

IGNORED = -100  # the label of a token that carries no loss

Inputs = Mapping[str, Any]

# The key under which a task's batch holds `Example.numbers`. A task that is not here has `labels`, and no numbers.
NUMBERS = {"preference": "numbers", "ranking": "margin", "unpaired": "label"}
FOR_THE_LOSS = (
    "labels",
    "completion_mask",
    *NUMBERS.values(),
    "KL_input_ids",
    "KL_attention_mask",
    "KL_completion_mask",
)
OF_THE_TOKENS = ("input_ids", "attention_mask", "position_ids")
FROM_POSITIONS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")
TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")  # all zero for text


class NotSequences(Exception):
    """A batch says more than its tokens and their loss mask do. The message completes "the batch ..."."""


@dataclass(frozen=True)
class Collator:
    """The default `data_collator`."""

    task: str
    pad: int

    @property
    def has_labels(self) -> bool:
        return self.task not in NUMBERS

    @property
    def has_pairs(self) -> bool:
        return self.task in ("preference", "ranking")

    def __call__(self, rows: Sequence[Inputs]) -> dict[str, Tensor]:
        """Rows as `trainer.train_dataset` shows them."""
        return self.batch_of([self._example_of(row, number) for number, row in enumerate(rows, 1)])

    def batch_of(self, examples: list[Example]) -> dict[str, Tensor]:
        sequences = self.in_batch_order(sequences_of(examples))
        tokens = [sequence.tokens[sequence.tokens != END] for sequence in sequences]
        scored = _padded([sequence.scored for sequence in sequences], 0)
        batch = {"input_ids": _padded(tokens, self.pad), "attention_mask": _padded(list(map(np.ones_like, tokens)), 0)}
        if self.has_labels:
            return batch | {"labels": batch["input_ids"].masked_fill(scored == 0, IGNORED)}
        if self.task != "ranking":
            batch["completion_mask"] = scored
        numbers = torch.tensor([example.numbers for example in examples])
        if self.task == "unpaired":
            batch["label"] = numbers[:, 0].bool()
        elif numbers.any() or (self.task == "preference" and numbers.numel()):
            batch[NUMBERS[self.task]] = numbers.squeeze(1)
        return batch

    def in_batch_order(self, items: list[Any]) -> list[Any]:
        return items[0::2] + items[1::2] if self.has_pairs else items

    def in_example_order(self, rows: Tensor) -> Tensor:
        return torch.stack(rows.chunk(2), 1).flatten(0, 1) if self.has_pairs else rows

    def loss_mask(self, batch: Inputs) -> Tensor:
        """True at each token that is predicted."""
        name = "labels" if self.has_labels else "attention_mask" if self.task == "ranking" else "completion_mask"
        if missing := [key for key in ("input_ids", name) if batch.get(key) is None]:
            raise InputError(f"The collator's batch has no `{missing[0]}`, only {', '.join(batch)}. Add it.")
        if batch[name].shape != batch["input_ids"].shape or batch[name].dim() != 2:
            raise InputError(f"In the collator's batch, `input_ids` and `{name}` must both be [rows, length].")
        mask = batch[name] != (IGNORED if self.has_labels else 0)
        mask[:, 0] = False
        return mask

    def take_apart(self, batch: Inputs) -> list[Example]:
        """The examples for which the engine computes what the model would for this batch."""
        loss_mask = self.loss_mask(batch).cpu()
        if others := other_inputs(batch):
            raise NotSequences(f"has `{others[0]}`")
        if self.has_labels and not torch.equal(batch["labels"].cpu()[loss_mask], batch["input_ids"].cpu()[loss_mask]):
            raise NotSequences("has `labels` that are not its tokens")
        if self.has_pairs and len(loss_mask) % 2:
            raise InputError("A batch of pairs must have an even number of rows: the chosen, and then the rejected.")
        order = self.in_example_order(torch.arange(len(loss_mask))).tolist()
        sequences = [part for row in order for part in _sequences_in(batch, row, loss_mask[row].numpy())]
        if self.has_labels:
            return [Example((sequence,), 0) for sequence in sequences]
        if len(sequences) != len(order):
            raise NotSequences("has several sequences in a row")
        if self.task == "ranking":
            sequences = [TokenSequence.whole(sequence.tokens, self.pad) for sequence in sequences]
        groups = list(zip(sequences[0::2], sequences[1::2], strict=True) if self.has_pairs else zip(sequences))
        numbers = self._numbers_in(batch, len(groups))
        return [Example(group, 0, tuple(values)) for group, values in zip(groups, numbers, strict=True)]

    def _numbers_in(self, batch: Inputs, count: int) -> list[list[float]]:
        name = NUMBERS[self.task]
        if name not in batch and self.has_pairs:
            return [[0.0] if self.task == "ranking" else []] * count
        if len(batch.get(name, ())) != count:
            raise InputError(f"The collator's batch has {count} examples, so it needs as many values in `{name}`.")
        return torch.as_tensor(batch[name]).float().reshape(count, -1).tolist()

    def _example_of(self, row: Inputs, number: int) -> Example:
        try:
            if self.has_labels:
                return Example(_labelled(row), number)
            if self.task == "ranking":
                texts = tuple(TokenSequence.whole(row[name], self.pad) for name in ("chosen_ids", "rejected_ids"))
                return Example(texts, number, (row.get("margin", 0.0),))
            answers = ("chosen_ids", "rejected_ids") if self.has_pairs else ("completion_ids",)
            example = Example(tuple(_answering(row["prompt_ids"], row[name]) for name in answers), number)
            return example if self.has_pairs else replace(example, numbers=(float(row["label"]),))
        except KeyError as error:
            raise InputError(f"A row has no `{error.args[0]}`. Tokenise the rows, or give a `data_collator`.") from None


def other_inputs(batch: Inputs) -> list[str]:
    """The keys whose meaning is not in the tokens, such as `pixel_values`."""
    known = {*OF_THE_TOKENS, *FOR_THE_LOSS, *(FROM_POSITIONS if "position_ids" in batch else ())}
    known |= {name for name in TOKEN_TYPES if name in batch and not batch[name].any()}
    return [name for name in batch if name not in known and batch[name] is not None]


def _sequences_in(batch: Inputs, row: int, scored: np.ndarray) -> list[TokenSequence]:
    """One row without its padding. With no attention mask, a new sequence begins wherever the positions restart."""
    tokens, mask, positions = (
        None if batch.get(name) is None else batch[name][row].cpu().numpy() for name in OF_THE_TOKENS
    )
    assert tokens is not None
    if any(values is not None and values.shape != tokens.shape for values in (mask, positions)):
        raise NotSequences("has an attention mask or positions of another shape than its tokens")
    kept = np.arange(len(tokens)) if mask is None else np.flatnonzero(mask)
    if mask is not None and (mask.max() > 1 or (np.diff(kept) > 1).any()):
        raise NotSequences("has an attention mask with gaps or with numbered parts")
    if scored[kept].sum() < scored.sum():
        raise NotSequences("puts loss on padding")
    parts = [kept]
    if positions is not None:
        if mask is None:
            parts = np.split(kept, np.flatnonzero(positions[1:] == 0) + 1)
        if not all(np.array_equal(positions[part], np.arange(len(part))) for part in parts):
            raise NotSequences("has positions of its own")
    return [TokenSequence.of(tokens[part], scored[part]) for part in parts]


def _labelled(row: Inputs) -> tuple[TokenSequence, ...]:
    tokens = np.asarray(row["input_ids"])
    scored = np.asarray(row.get("labels", tokens)) != IGNORED
    for name in ("completion_mask", "assistant_masks"):
        scored &= np.asarray(row.get(name, True), dtype=bool)
    parts = np.split(np.arange(len(tokens)), np.cumsum(row.get("seq_lengths", [0]))[:-1])
    if "attention_mask" in row:
        parts = [part[np.asarray(row["attention_mask"], dtype=bool)[part]] for part in parts]
    return tuple(TokenSequence.of(tokens[part], scored[part]) for part in parts)


def _answering(prompt: Sequence[int], answer: Sequence[int]) -> TokenSequence:
    return TokenSequence.of([*prompt, *answer], [False] * len(prompt) + [True] * len(answer))


def _padded(rows: list[np.ndarray], value: int) -> Tensor:
    return pad_sequence([torch.tensor(row, dtype=torch.long) for row in rows], batch_first=True, padding_value=value)
