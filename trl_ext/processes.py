"""Run a module in a child process, so that a crash in it does not end this one."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from trl_ext.redaction import redact, secrets_in_environment

LOG_TAIL = 20_000


def run_module(arguments: list[str], log: Path, timeout: float | None = None) -> int | None:
    """Run `python -m`, adding its output to `log`. Returns its exit status, or `None` if it ran out of time."""
    with log.open("ab") as file:
        process = subprocess.Popen(
            [sys.executable, "-m", *arguments],
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=subprocess.STDOUT,
            env=os.environ | {"PYTHONUNBUFFERED": "1", "PYTHONUTF8": "1"},
        )
    try:
        return process.wait(timeout)
    except subprocess.TimeoutExpired:
        return None
    except KeyboardInterrupt as interrupt:
        # Ctrl-C raises this without arguments, and reaches the child too. A second signal would stop it from saving.
        if interrupt.args:
            process.terminate()
        process.wait()
        raise
    finally:
        if process.poll() is None:
            kill_tree(process.pid)
            process.wait()
        log.write_text(redact(log.read_text("utf-8", "replace"), secrets_in_environment()), "utf-8")


def kill_tree(pid: int) -> None:
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(pid)
        for process in [parent, *parent.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def why_it_failed(status: int, log: Path) -> str:
    """The last error in the log of a process, in its own words."""
    if status == -9:
        return "It was killed, most likely for want of memory."
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - LOG_TAIL))
        tail = "\n" + file.read().decode(errors="replace").replace("\r", "\n").strip()
    _, found, message = tail.rpartition("\nerror: ")
    if not (found and status == 2):  # not one of our own refusals, so take the last line
        message = tail.rpartition("\n")[2]
    return message or f"It ended with status {status}."
