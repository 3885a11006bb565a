"""A job's `events.jsonl`. It only grows, so a byte offset in it serves as an event's id."""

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
            # Drop a last line that a kill cut short.
            self._file.truncate(sum(len(line) for line in file if line.endswith(b"\n")))
        self._metrics = {_key(event["data"]) for event in read_lines(path) if event["event"] == "metrics"}

    def write(self, event: str, data: Any) -> None:
        line = f"{to_json({'event': event, 'data': data})}\n".encode()
        with self._lock:
            if (written := self._file.write(line)) < len(line):  # the disk is full
                self._file.truncate(self._file.tell() - written)

    def write_metrics(self, line: dict[str, Any]) -> None:
        """Write a line of metrics unless it is already there. A resumed run writes its history again."""
        if (key := _key(line)) not in self._metrics:
            self._metrics.add(key)
            self.write("metrics", line)


def _key(line: dict[str, Any]) -> int:
    return hash(json.dumps(line, sort_keys=True))


def lines_after(path: Path, start: int) -> list[tuple[int, Any]]:
    """The next whole lines of a growing JSONL file after the offset `start`, each with the offset of its end."""
    try:
        if path.stat().st_size <= start:
            return []
        with path.open("rb") as file:
            if start:  # a client may give an offset inside a line, so skip to the next line's start
                file.seek(start - 1)
                file.readline()
            start, lines = file.tell(), file.readlines(MOST_AT_ONCE)
    except FileNotFoundError:
        return []
    found = []
    for line in lines:
        if line.endswith(b"\n"):
            start += len(line)
            found.append((start, json.loads(line)))
    return found


def frame(event: str, data: Any, event_id: int | None = None) -> str:
    """One server-sent event. The data is JSON, which has no line breaks, so no text in it can pass for an event."""
    id_line = "" if event_id is None else f"id: {event_id}\n"
    return f"{id_line}event: {event}\ndata: {to_json(data)}\n\n"
