"""Start an entry's process, and fetch what it measured."""

import math
import os
import pickle
import sys
import tempfile
from pathlib import Path

from benchmarks import processes
from benchmarks.entry import JOB_FILE, RESULT_FILE
from benchmarks.results import Entry, Result
from benchmarks.work import Race


def run_entry(race: Race, entry: Entry, memory_cap: float = math.inf, seconds: float = math.inf) -> tuple[Result, str]:
    """Returns its log too."""
    # The model is on disk by now, so no entry waits for the network. TRL refuses one process with several GPUs.
    first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    environment = {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": first_gpu}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        folder = Path(name)
        (folder / JOB_FILE).write_bytes(pickle.dumps((race, entry)))
        command = [sys.executable, "-m", "benchmarks.entry", name]
        ending = processes.run(command, folder, memory_cap, seconds, **environment)
        result = pickle.loads((folder / RESULT_FILE).read_bytes()) if (folder / RESULT_FILE).exists() else Result()
    result.failure = result.failure or ending.failure
    result.gigabytes = result.gigabytes or ending.gigabytes
    return result, ending.log
