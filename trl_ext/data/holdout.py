"""Hold rows out for evaluation, with no prompt on both sides."""

from array import array
from dataclasses import replace

import numpy as np
import xxhash

from trl_ext.data.examples import Reader
from trl_ext.data.layouts import Row
from trl_ext.data.messages import media_of
from trl_ext.data.problems import BadRows
from trl_ext.data.sources import Source
from trl_ext.errors import InputError


def prompt_key(values: Row, seed: int = 0) -> int:
    """Equal for rows that ask the same, whatever their layout, system prompt, letter case and spacing.

    A conversation is known by its first question, since every later turn is trained with that one before it.
    """
    asked = values.get("prompt") or values.get("messages") or values.get("text") or str(values["input_ids"])
    if isinstance(asked, list):
        questions = [message["content"] for message in asked if message["role"] == "user"] or [asked[0]["content"]]
        shown = [medium.digest for medium in media_of(asked)]
        asked = " ".join([*(questions[:1] if "messages" in values else questions), *shown])
    return xxhash.xxh3_64_intdigest(" ".join(asked.casefold().split()).encode(errors="replace"), seed % 2**64)


def hold_out(
    sources: list[Source], reader: Reader, share: float, seed: int
) -> tuple[list[Source], list[Source | None]]:
    """Each source's training rows, and its held-out rows if it has any. One cut serves all, so that they agree."""
    if any(source.is_stream for source in sources):
        raise InputError(
            "`eval_split` needs to see all rows, so it cannot split a stream. Give evaluation data instead."
        )
    keys = [
        np.array(array("Q", (prompt_key(row.values, seed) for row in reader.read(source, BadRows()))), dtype=np.uint64)
        for source in sources
    ]
    distinct, counts = np.unique(np.concatenate(keys), return_counts=True)
    if len(distinct) == 0:
        return sources, [None] * len(sources)  # reading them for training will name what is wrong
    if len(distinct) == 1:
        raise InputError("`eval_split` needs rows with different prompts, and all have the same one.")
    cut = int(distinct[np.abs(counts.cumsum()[:-1] - share * counts.sum()).argmin()])
    training = [replace(source, keeps=lambda values: prompt_key(values, seed) > cut) for source in sources]
    held_out = [
        replace(
            source,
            name=f"the held-out part of {source.name}",
            keeps=lambda values: prompt_key(values, seed) <= cut,
            reports_bad_rows=False,
        )
        if (own <= cut).any()
        else None
        for source, own in zip(sources, keys, strict=True)
    ]
    return training, held_out
