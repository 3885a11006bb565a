"""Run a command with cold caches, within limits of memory and time."""

import math
import os
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from benchmarks.results import OUT_OF_TIME

CACHES = ("TRL_EXT_CACHE", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")


@dataclass
class Ending:
    gigabytes: float  # the most that was resident
    failure: str | None
    log: str


def run(
    command: list[Any], scratch: Path, cap: float = math.inf, seconds: float = math.inf, **environment: str
) -> Ending:
    """`cap` is in GB. The caches and the command's temporary files go into `scratch`."""
    folders = {name: str(scratch / name.lower()) for name in CACHES} | {"TMPDIR": str(scratch)}
    environment = os.environ | folders | {"HF_HUB_DISABLE_TELEMETRY": "1"} | environment
    peak, failure, deadline = 0.0, None, time.monotonic() + seconds
    with (scratch / "log").open("wb") as log:
        process = psutil.Popen(command, env=environment, stdout=log, stderr=subprocess.STDOUT)
        try:
            while process.poll() is None and failure is None:
                peak = max(peak, process.memory_info().rss / 1e9)
                if peak > cap:
                    failure = "over the memory cap"
                elif time.monotonic() > deadline:
                    failure = OUT_OF_TIME
                time.sleep(0.02)
        finally:
            if process.poll() is None:
                _end(process)
    if failure is None and process.returncode:
        failure = f"exit status {process.returncode}"
    return Ending(peak, failure, (scratch / "log").read_text(encoding="utf-8", errors="replace"))


def peak_memory(command: list[Any], scratch: Path) -> float:
    """The most resident GB of a command that must succeed."""
    ending = run(command, scratch)
    if ending.failure:
        sys.exit(f"A run failed:\n{ending.log}")
    return ending.gigabytes


def _end(process: psutil.Popen) -> None:
    """With its children, as a compiler's workers would slow the next run."""
    for member in [*process.children(recursive=True), process]:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()
