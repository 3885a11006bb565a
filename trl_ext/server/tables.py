"""A page of a job's rows or samples. Their file may be larger than memory, and may still be growing."""

import heapq
import json
import math
from collections import deque
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field


class RowQuery(BaseModel):
    offset: int | None = Field(None, ge=0, description="Without it and without an `order`, the last rows.")
    limit: int = Field(20, ge=1, le=200)
    order: Literal["oldest", "newest", "best", "worst"] | None = Field(None, description="The last two go by reward.")
    search: str = Field("", max_length=200, description="Text that the row has, in any case.")
    step: int | None = None
    stop_reason: Literal["stop", "length"] | None = None

    def admits(self, line: bytes) -> bool:
        wanted = {name: value for name in ("step", "stop_reason") if (value := getattr(self, name)) is not None}
        if not (wanted or self.search):
            return True
        row = json.loads(line)
        has_text = any(self.search.casefold() in text.casefold() for text in _texts(row))
        return has_text and all(row.get(name) == value for name, value in wanted.items())


def read_page(path: Path, query: RowQuery) -> dict[str, Any]:
    """The rows that were asked for, and how many match in all."""
    total, start = 0, min(query.offset or 0, 2**31)
    end = start + query.limit

    def matching() -> Iterator[bytes]:
        nonlocal total
        if path.exists():
            with path.open("rb") as file:
                for line in file:
                    if line.endswith(b"\n") and query.admits(line):
                        total += 1
                        yield line

    lines = matching()
    if query.order in ("best", "worst"):
        sign = -1 if query.order == "best" else 1
        page = heapq.nsmallest(end, lines, key=lambda line: _rank(json.loads(line).get("reward"), sign))[start:]
    elif query.order == "newest":
        page = list(reversed(deque(lines, end)))[start:]
    elif query.order is None and query.offset is None:
        page = list(deque(lines, query.limit))
    else:
        page = list(islice(lines, start, end))
        deque(lines, 0)  # to count the rest
    return {"rows": list(map(json.loads, page)), "total": total}


def _rank(reward: float | None, sign: int) -> float:
    return math.inf if reward is None else sign * reward


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        value = [item for name, item in value.items() if name not in ("role", "stop_reason")]
    if isinstance(value, list):
        for item in value:
            yield from _texts(item)
    elif isinstance(value, str):
        yield value
