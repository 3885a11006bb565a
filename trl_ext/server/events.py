"""A job's `events.jsonl`. It only grows, so a place in it serves as an event's id."""

import json
import threading
from pathlib import Path
from typing import Any

from trl_ext.runs.files import read_lines, to_json

EVENTS = "events.jsonl"
MOST_AT_ONCE = 2**18  # bytes


class EventWriter:
    def __init__(self, folder: Path) -> None:
        path, self._lock = folder / EVENTS, threading.Lock()
        self._file = path.open("a+b", buffering=0)
        with path.open("rb") as file:
            self._file.truncate(sum(len(line) for line in file if line.endswith(b"\n")))  # a kill may have cut the last
        self._metrics = {_key(it["data"]) for it in read_lines(path) if it["event"] == "metrics"}

    def write(self, event: str, data: Any) -> None:
        line = f"{to_json({'event': event, 'data': data})}\n".encode()
        with self._lock:
            if (written := self._file.write(line)) < len(line):  # the disk is full
                self._file.truncate(self._file.tell() - written)

    def write_metrics(self, line: dict[str, Any]) -> None:
        """Once, though a resumed run writes its history again."""
        if (key := _key(line)) not in self._metrics:
            self._metrics.add(key)
            self.write("metrics", line)


def _key(line: dict[str, Any]) -> int:
    return hash(json.dumps(line, sort_keys=True))


def lines_after(path: Path, start: int) -> list[tuple[int, Any]]:
    """Some whole lines of a growing JSONL file, each with the place of its end."""
    try:
        if path.stat().st_size <= start:
            return []
        with path.open("rb") as file:
            if start:  # it may come from a client, and lie inside a line
                file.seek(start - 1)
                file.readline()
            start, lines = file.tell(), file.readlines(MOST_AT_ONCE)
    except FileNotFoundError:
        return []
    return [(start := start + len(line), json.loads(line)) for line in lines if line.endswith(b"\n")]


def frame(event: str, data: Any, event_id: int | None = None) -> str:
    """JSON has no line breaks, so no text can pass for a frame."""
    return f"id: {event_id}\n" * (event_id is not None) + f"event: {event}\ndata: {to_json(data)}\n\n"
