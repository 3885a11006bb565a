"""Take only some of a source's columns or rows, as the entries of TRL's `datasets` can."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import islice
from typing import Any

from trl_ext.data.columns import list_columns
from trl_ext.data.sources import RawRow, Source
from trl_ext.errors import InputError, logger


def with_columns(source: Source, names: list[str]) -> Source:
    """The same rows with only these columns. A row of a JSON file may lack one that others have."""
    found: dict[Any, None] = {}
    for _, _, raw in islice(source.rows(), 1000 if source.is_stream else None):
        found |= dict.fromkeys(raw if isinstance(raw, Mapping) else ())
        if all(str(name) in found for name in names):
            break
    if missing := [name for name in names if str(name) not in found]:
        raise InputError(f"{source.name} has no column `{missing[0]}` to select; {list_columns(found)}.")

    def rows() -> Iterator[RawRow]:
        for file, number, raw in source.rows():
            yield file, number, {name: raw[name] for name in names if name in raw} if isinstance(raw, Mapping) else raw

    return replace(source, rows=rows, opened=source.opened and source.opened | {"selected": names})


def in_fractions(sources: list[Source], fractions: list[Any]) -> list[Source]:
    """The first rows of each source, as many as give it its share with no row taken twice."""
    if not all(isinstance(share, int | float) and 0 <= share < math.inf for share in fractions) or not any(fractions):
        raise InputError(f"Give each entry of `datasets` a `fraction` of 0 or more, or give none one; not {fractions}.")
    if any(source.is_stream for source in sources):
        raise InputError("A stream has no length to take a `fraction` of. Give each entry a `weight` instead.")
    sizes, shares = list(map(length_of, sources)), [fraction / sum(fractions) for fraction in fractions]
    total = min(size / share for size, share in zip(sizes, shares, strict=True) if share)
    parts = []
    for source, size, share in zip(sources, sizes, shares, strict=True):
        if share and not size:
            raise InputError(f"{source.name} has no rows.")
        count = round(share * total)
        logger.info(f"For its `fraction`, {source.name} gives its first {count:,} of {size:,} rows.")
        parts += [_first_rows(source, count)] if count else []
    return parts


def length_of(source: Source) -> int:
    """The number of rows, good or bad."""
    return sum(1 for _ in source.rows())


def _first_rows(source: Source, count: int) -> Source:
    return replace(source, rows=lambda: islice(source.rows(), count))
