"""Compare two expressions with math-verify, in a process of its own so that any thread may ask and none can hang."""

import atexit
import json
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

from trl_ext.errors import RewardError


class Comparer:
    def __init__(self, seconds: float = 5.0) -> None:
        self._seconds = seconds
        self._lock = threading.Lock()
        self._process: subprocess.Popen[str] | None = None
        atexit.register(self.close)

    def __call__(self, gold: str, answer: str) -> bool | None:
        """None if `gold` cannot be read. An answer that cannot be worked out in time is wrong."""
        with self._lock:
            agree = ""
            try:
                process = self._running()
                assert process.stdin and process.stdout
                print(json.dumps([gold, answer]), file=process.stdin, flush=True)
                is_readable, agree = process.stdout.readline(), process.stdout.readline()
            finally:
                if not agree:  # the worker has died, or its late reply would be taken for the next question's
                    self.close()
        return agree == "True\n" if is_readable == "True\n" else None

    def close(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            with suppress(BrokenPipeError), process:
                process.kill()

    def _running(self) -> subprocess.Popen[str]:
        if self._process is None or self._process.poll() is not None:
            self.close()
            command = [sys.executable, "-P", str(Path(__file__).with_name("maths_worker.py")), str(self._seconds)]
            pipe = subprocess.PIPE
            self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, text=True)
            if self._process.stdout and self._process.stdout.readline() != "ready\n":
                raise RewardError("math-verify does not start. To see why, run: python -c 'import math_verify'")
        return self._process


are_equal = Comparer()
