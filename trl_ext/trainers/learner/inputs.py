"""From what a user hands to a `Learner` to examples, and to a value for each of their scored tokens."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trl_ext.data.encoding import Encoder
from trl_ext.data.examples import Reader, guess_task
from trl_ext.data.held import HeldData
from trl_ext.data.problems import BadRows
from trl_ext.data.sources import as_source
from trl_ext.data.tasks import TASKS
from trl_ext.errors import InputError, did_you_mean
from trl_ext.sequences import Example, TokenSequence
from trl_ext.step.batch import Step
from trl_ext.trainers.learner.prompts import PromptReader
from trl_ext.trainers.learner.rollout import Rollout
from trl_ext.trainers.run.data import TrainingData


class Inputs:
    def __init__(self, data: TrainingData, processing_class: Any, template_options: dict[str, Any]) -> None:
        self._data, self._processing_class, self._template_options = data, processing_class, template_options

    def encode(self, rows: Any, task: str | None = None) -> list[Example]:
        source = as_source(rows, "rows")
        if source.is_stream:
            raise InputError("`encode` holds its rows in memory, so give it a stream in parts, as lists.")
        task = task or guess_task(source)
        if task not in TASKS:
            raise InputError(f"`task` must be one of {', '.join(TASKS)}.{did_you_mean(task, TASKS)}")
        reader = self._data.spec.reader()
        if not (isinstance(reader, PromptReader) and reader.task == task):  # an online trainer's adds its tools
            reader = PromptReader(task, template_options=self._template_options)
        rows_read = Reader(task).read(source, BadRows()) if task == "sft" else ()
        are_dialogues = {"messages" in row.values for row in rows_read}
        if len(are_dialogues) > 1:
            raise InputError("Some rows are whole conversations and some are not. Encode each kind by itself.")
        encoder = self._assistant_encoder if any(are_dialogues) else self._data.encoder
        examples = HeldData(source, reader, encoder, self._data.args.skip_bad_rows)
        if examples.conversational:
            self._data.stop_at_end_of_turn()
        return list(examples)

    def examples(self, items: Sequence[Any]) -> list[Example]:
        """One for each item, to be scored."""
        items = _as_list(items, "examples")
        if all(_is_messages(item) for item in items):
            items = [{"messages": item} for item in items]
        if all(isinstance(item, Mapping) for item in items):
            examples = self._encode_all(items, "preference" if "chosen" in items[0] else "sft")
        else:
            examples = [self._example(item, row) for row, item in enumerate(items, 1)]
        for number, example in enumerate(examples, 1):
            if not (example.sequences and all(sequence.num_scored for sequence in example.sequences)):
                raise InputError(f"Example {number} has no token to score. It needs an answer, and a token before it.")
        return examples

    def prompts(self, items: Sequence[Any]) -> list[Example]:
        """One for each item, to be sampled from."""
        items = _as_list(items, "prompts")
        if all(isinstance(item, Example) for item in items):
            return list(map(_as_prompt, items))
        if all(isinstance(item, str | Mapping) or _is_messages(item) for item in items):
            return self._encode_all(
                [item if isinstance(item, Mapping) else {"prompt": item} for item in items], "prompt"
            )
        examples = []
        for row, item in enumerate(items, 1):
            tokens = self._unpadded(item, "prompts")
            examples.append(Example((TokenSequence.of(tokens, [False] * len(tokens)),), row, fields={"prompt": ""}))
        return examples

    @cached_property
    def _assistant_encoder(self) -> Encoder:
        return Encoder(self._processing_class, replace(self._data.encoder.options, assistant_only_loss=True))

    def _encode_all(self, rows: list[Any], task: str) -> list[Example]:
        """The caller's other lists are aligned with these rows, so none may be dropped or split."""
        examples = self.encode(rows, task)
        if [example.row for example in examples] != list(range(1, len(rows) + 1)):
            raise InputError(f"The {len(rows)} rows give {len(examples)} examples. Call `encode`, and pass on those.")
        return examples

    def _example(self, item: Any, row: int) -> Example:
        if isinstance(item, Example):
            for sequence in item.sequences:
                self._sequence(sequence)
            return item
        is_group = isinstance(item, list | tuple) and item and isinstance(item[0], Rollout | TokenSequence)
        members = item if is_group else [item]
        rows = [member.fields if isinstance(member, Rollout) else {} for member in members]
        has_one_prompt = all(fields.get("prompt") == rows[0].get("prompt") for fields in rows)
        fields = rows[0] if has_one_prompt else None
        return Example(tuple(map(self._sequence, members)), row, fields=fields)

    def _sequence(self, item: Any) -> TokenSequence:
        if isinstance(item, Rollout):
            return item.sequence
        if isinstance(item, TokenSequence):
            token_ids(item.tokens, self._data.encoder, "examples")
            if len(item.scored) != len(item.tokens):
                raise InputError("A `TokenSequence` needs as many values of `scored` as it has tokens.")
            return item
        tokens = self._unpadded(item, "examples")
        return TokenSequence.of(tokens, [True] * len(tokens))

    def _unpadded(self, row: Any, name: str) -> list[int]:
        """A single pad token proves nothing, since it is often the token that ends a text."""
        tokens, padding = token_ids(row, self._data.encoder, name), [self._data.encoder.tokenizer.pad_token_id] * 2
        if padding in (tokens[:2], tokens[-2:]):
            raise InputError(f"A row of `{name}` is padded. Tokenise without `padding`, as rows may differ in length.")
        return tokens


def token_ids(row: Any, encoder: Encoder, name: str) -> list[int]:
    """One row of the argument `name`."""
    tokens = np.asarray(row.cpu() if isinstance(row, Tensor) else row)
    is_ids = tokens.ndim == 1 and tokens.dtype.kind in "iu" and len(tokens) > 0
    if not is_ids or tokens.min() < 0 or tokens.max() >= (encoder.options.vocabulary or 2**31):
        raise InputError(f"`{name}` must be a list of rows of token ids, none empty or padded. One is {row!r:.60}.")
    return tokens.tolist()


def values_at_each_token(
    step: Step, per_token: Mapping[str, Any], per_sequence: Mapping[str, Any], device: torch.device
) -> dict[str, Tensor]:
    values = {}
    for name, given in per_token.items():
        is_by_sequence = isinstance(given, list | tuple) and all(hasattr(part, "__len__") for part in given)
        if is_by_sequence and [len(part) for part in given] != step.lengths:
            raise InputError(f"In `per_token`, each row of `{name}` needs one value for each of its scored tokens.")
        flat = torch.cat([_constant(part, device) for part in given]) if is_by_sequence else _constant(given, device)
        values[name] = _with_length(flat, step.num_scored, f"`per_token[{name!r}]`", "scored tokens")
    for name, given in per_sequence.items():
        if name in values:
            raise InputError(f"`{name}` is in both `per_token` and `per_sequence`.")
        each = _with_length(_constant(given, device), len(step.sequences), f"`per_sequence[{name!r}]`", "sequences")
        values[name] = step.layout(device).repeat(each)
    return values


def _constant(values: Any, device: torch.device) -> Tensor:
    tensor = values.detach() if isinstance(values, Tensor) else torch.tensor(values)
    return tensor.to(device, torch.float32 if tensor.is_floating_point() else tensor.dtype)


def _with_length(values: Tensor, length: int, name: str, things: str) -> Tensor:
    if values.shape != (length,):
        raise InputError(f"{name} has the shape {tuple(values.shape)}, and there are {length} {things}.")
    return values


def _as_prompt(example: Example) -> Example:
    if "prompt" in (example.fields or {}):
        return example
    if example.sequences[0].num_scored:
        raise InputError('These examples have no prompt apart from their answer. Use `encode(rows, "prompt")`.')
    return replace(example, fields={**(example.fields or {}), "prompt": ""})


def _as_list(items: Any, name: str) -> list[Any]:
    is_single = isinstance(items, str | Mapping | Example | Rollout | TokenSequence) or _is_messages(items)
    if is_single or not len(items):
        raise InputError(f"`{name}` must be a list with one item or more. Put a single one into a list.")
    return list(items)


def _is_messages(item: Any) -> bool:
    return isinstance(item, list) and bool(item) and isinstance(item[0], Mapping) and "role" in item[0]
