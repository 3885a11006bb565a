import math
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import psutil


def peak_memory(command: list[Any], scratch: Path, cap: float = math.inf, **environment: str) -> float:
    """Run it with a cold cache, and return its most resident GB. One that passes `cap` is ended."""
    environment = os.environ | {"TRL_EXT_CACHE": str(scratch), "HF_HUB_DISABLE_TELEMETRY": "1"} | environment
    peak = 0.0
    with (scratch / "log").open("wb") as log:
        process = psutil.Popen(command, env=environment, stdout=log, stderr=subprocess.STDOUT)
        while process.poll() is None:
            if (peak := max(peak, process.memory_info().rss / 1e9)) > cap:
                process.kill()
                process.wait()
                return peak
            time.sleep(0.02)
    if process.returncode:
        sys.exit(f"A run failed:\n{(scratch / 'log').read_text(encoding='utf-8')}")
    return peak
