"""The counts of a run: on the terminal, and in `synthesis.json`."""

import threading
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from trl_ext.errors import logger, printable
from trl_ext.generation.chat import Reply
from trl_ext.runs.files import read_versioned, write_versioned

STATUS, FORMAT_VERSION = "synthesis.json", 1
SAVE_EVERY = 0.5  # seconds


@dataclass
class Tally:
    name: str
    kept: int = 0
    dropped: dict[str, int] = field(default_factory=dict)  # by reason


class Notes(list[str]):
    """What the user should know besides the counts, such as the files that were left out."""

    def add(self, note: str) -> None:
        self.append(note)
        logger.warning(printable(note))


class Progress:
    def __init__(self, folder: Path, record: dict[str, Any], rows: int, stages: list[str]) -> None:
        self._path, self._record, self.rows = folder / STATUS, record, rows
        self.stages = list(map(Tally, stages))
        self._usage = Counter(dict.fromkeys(("calls", "reused_calls", "input_tokens", "output_tokens"), 0))
        self._usage["unreadable_replies"] = 0
        self._lock, self._began, self._saved = threading.Lock(), time.monotonic(), 0.0
        self._bar = tqdm(desc="Synthesising", total=rows, unit=" rows", delay=1, miniters=0)

    def count_call(self, reply: Reply, is_reused: bool) -> None:
        tokens = {"input_tokens": reply.input_tokens, "output_tokens": reply.output_tokens}
        self.count(calls=1, reused_calls=is_reused, **tokens)

    def count(self, **amounts: int) -> None:
        with self._lock:
            self._usage.update(amounts)

    def tick(self) -> None:
        if time.monotonic() - self._saved > SAVE_EVERY:
            record = self.save("running")
            self._bar.set_postfix_str(f"{record['input_tokens'] + record['output_tokens']:,} tokens", refresh=False)
            self._bar.update(record["settled"] - self._bar.n)

    def save(self, status: str, **more: Any) -> dict[str, Any]:
        self._saved = time.monotonic()
        settled = self.stages[-1].kept + sum(sum(stage.dropped.values()) for stage in self.stages)
        seconds, usage = self._saved - self._began, dict(self._usage)
        # Saved replies took no time, so the pace is that of the new calls.
        new_calls, calls_left = usage["calls"] - usage["reused_calls"], usage["calls"] * (self.rows - settled)
        left = round(calls_left / settled * seconds / new_calls) if settled and new_calls else None
        self._record |= {"status": status, "rows": self.rows, "settled": settled, "kept": self.stages[-1].kept}
        self._record |= usage | {"seconds": round(seconds, 1), "seconds_left": left}
        self._record |= {"stages": list(map(vars, self.stages))} | more
        write_versioned(self._path, FORMAT_VERSION, self._record)
        if status != "running":
            self._bar.update(settled - self._bar.n)
            self._bar.close()
        return self._record


def warnings_of(status: str, kept: int, rows: int) -> list[str]:
    """What the user must see about a run that has come to its end."""
    if status == "stopped":
        return [f"The token budget ran out, with {kept:,} of {rows:,} rows made."]
    return [] if kept else ["Every row was dropped."]


def read_status(folder: Path) -> dict[str, Any]:
    return read_versioned(folder / STATUS, FORMAT_VERSION)
