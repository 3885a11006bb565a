"""Rows that say which tokens they are, so that no template, BOS or EOS is added to them."""

from os.path import commonprefix
from typing import Any

from trl_ext.data.layouts import Row
from trl_ext.data.messages import from_json
from trl_ext.data.problems import RowError, UnusableRow, describe

ANSWER_IDS = ("completion_ids", "chosen_ids", "rejected_ids")
PER_TOKEN = ("input_ids", "labels", "completion_mask", "assistant_masks")
MASK = "attention_mask"


def is_tokenised(values: Row) -> bool:
    return "input_ids" in values or "prompt_ids" in values or "segments" in values


def is_pair(values: Row) -> bool:
    return "chosen" in values or "chosen_ids" in values


def has_only_ids(row: Row, field: str) -> bool:
    """Whether `field` is given as tokens alone. Text wins over its tokens, which may be another tokenizer's."""
    return row.get(f"{field}_ids") is not None and row.get(field) is None and row.get("messages") is None


def read_input_ids(row: Row) -> Row:
    fields = [name for name in PER_TOKEN if row.get(name)]
    if "input_ids" not in fields:
        raise UnusableRow("`input_ids` is empty")
    for field in fields:
        if len(_whole_numbers(row, field)) != len(row["input_ids"]):
            raise RowError(f"`{field}` and `input_ids` differ in length")
    if any(label not in (-100, token) for label, token in zip(row.get("labels") or [], row["input_ids"], strict=False)):
        raise RowError("`labels` must repeat `input_ids` unshifted, with -100 where there is no loss")
    _check_tokens(row["input_ids"], "input_ids")
    if len(row.get("seq_lengths") or ()) > 1:  # a block of packed rows
        if min(_whole_numbers(row, "seq_lengths")) < 1 or sum(row["seq_lengths"]) != len(row["input_ids"]):
            raise RowError("`seq_lengths` must be positive, and add up to the length of `input_ids`")
        fields.append("seq_lengths")
    if _unpadded_part(row, "input_ids", MASK):
        if "seq_lengths" in fields:
            raise RowError(f"it has `seq_lengths`, and padding in its `{MASK}`; remove the padding")
        fields.append(MASK)
    return {field: row[field] for field in fields}


def without_padding(values: Row) -> Row:
    if MASK not in values or not (kept := _unpadded_part(values, "input_ids", MASK)):
        return values
    return values | {name: values[name][kept] for name in (*PER_TOKEN, MASK) if name in values}


def read_completion_ids(row: Row) -> Row:
    return {field: _tokens(row, field) for field in ("prompt_ids", "completion_ids")}


def read_pair_ids(row: Row, needs_prompt: bool) -> Row:
    """Without `prompt_ids`, the sides are whole texts, and their common start is the prompt if one is needed."""
    chosen, rejected = _tokens(row, "chosen_ids"), _tokens(row, "rejected_ids")
    if chosen == rejected:
        raise UnusableRow("`chosen_ids` and `rejected_ids` are the same, so there is nothing to prefer")
    prompt = _tokens(row, "prompt_ids") if row.get("prompt_ids") else []
    if needs_prompt and not prompt:
        prompt = list(commonprefix([chosen[:-1], rejected[:-1]]))
        if not prompt:
            raise UnusableRow("there is no `prompt_ids`, and the two sides do not start with a common prompt")
        chosen, rejected = chosen[len(prompt) :], rejected[len(prompt) :]
    elif not needs_prompt and chosen[: len(prompt)] == rejected[: len(prompt)] == prompt:
        prompt = []  # a reward model's whole texts hold it already
    return {"prompt_ids": prompt, "chosen_ids": chosen, "rejected_ids": rejected}


def read_segments(row: Row) -> Row:
    """Axolotl's template-free rows: pieces of text, each with a `label` that says whether it is trained."""
    segments = from_json(row["segments"], "segments")
    if not isinstance(segments, list) or not all(map(_is_segment, segments)):
        raise RowError("`segments` must list objects with a `text`, and a `label` of true or false")
    if not any(segment["label"] and segment["text"] for segment in segments):
        raise UnusableRow("none of its `segments` has text with the `label` true")
    return {"segments": [{"label": bool(segment["label"]), "text": segment["text"]} for segment in segments]}


def _is_segment(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("text"), str) and value.get("label") in (0, 1)


def _tokens(row: Row, field: str) -> list[int]:
    if field not in row:
        raise RowError(f"`{field}` is missing")
    if not (tokens := _whole_numbers(row, field)):
        raise UnusableRow(f"`{field}` is empty")
    _check_tokens(tokens, field)
    kept = _unpadded_part(row, field, f"{field.removesuffix('_ids')}_{MASK}")
    return tokens[kept] if kept else tokens


def _unpadded_part(row: Row, field: str, mask_name: str) -> slice | None:
    """Where the real tokens of `field` lie, if its mask says that it has others."""
    if not row.get(mask_name):
        return None
    if len(mask := _whole_numbers(row, mask_name)) != len(row[field]):
        raise RowError(f"`{mask_name}` and `{field}` differ in length")
    if 1 not in mask:
        raise UnusableRow(f"`{mask_name}` leaves no token")
    start, count = mask.index(1), mask.count(1)
    if count + mask.count(0) < len(mask) or 0 in mask[start : start + count]:
        raise RowError(f"`{mask_name}` must be one run of 1, with 0 for the padding at either end")
    return slice(start, start + count) if count < len(mask) else None


def _whole_numbers(row: Row, field: str) -> list[int]:
    if not isinstance(row[field], list) or not all(isinstance(value, int) for value in row[field]):
        raise RowError(f"`{field}` is {describe(row[field])}; it must be a list of whole numbers")
    return row[field]


def _check_tokens(tokens: list[int], field: str) -> None:
    if min(tokens) < 0 or max(tokens) >= 2**31:
        raise RowError(f"`{field}` holds a number that is no token")
