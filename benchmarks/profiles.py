"""Where one step's time goes: by kernel on a GPU, and by operation on a CPU."""

import json
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

# The trace's categories of events.
KINDS = {ProfilerActivity.CUDA: ("kernel", "gpu_memcpy", "gpu_memset"), ProfilerActivity.CPU: ("cpu_op",)}
LISTED = 20


@dataclass
class Profile:
    seconds: float
    calls: int
    longest: list[tuple[str, float, int]]  # names, with their seconds and calls


class Profiler:
    """It records from its making until `stop`."""

    def __init__(self) -> None:
        self._activity = ProfilerActivity.CUDA if torch.cuda.is_available() else ProfilerActivity.CPU
        self._profiler = profile(activities=[self._activity])
        self._profiler.start()

    def stop(self) -> Profile:
        """`key_averages` would make an object of each event, and a round of decoding has some 100,000."""
        self._profiler.stop()
        with tempfile.TemporaryDirectory() as folder:
            trace = Path(folder, "trace.json")
            self._profiler.export_chrome_trace(str(trace))
            events = json.loads(trace.read_bytes())["traceEvents"]
        return sum_up([event for event in events if event.get("cat") in KINDS[self._activity]])


def sum_up(events: list[dict[str, Any]]) -> Profile:
    """An operation's time includes those that it calls, which are not listed."""
    seconds: Counter[str] = Counter()
    calls: Counter[str] = Counter()
    busy_until: dict[int, float] = {}  # for each thread or stream
    for event in sorted(events, key=lambda event: (event["ts"], -event["dur"])):
        end = event["ts"] + event["dur"]
        if end > busy_until.get(event["tid"], 0):
            busy_until[event["tid"]] = end
            seconds[event["name"]] += event["dur"] / 1e6
            calls[event["name"]] += 1
    longest = [(name, spent, calls[name]) for name, spent in seconds.most_common(LISTED)]
    return Profile(seconds.total(), calls.total(), longest)
