"""Look after one job: `python -m trl_ext.server.runner FOLDER COMMAND...`. It needs no server to be running."""

import json
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from trl_ext.errors import InputError
from trl_ext.processes import why_it_failed
from trl_ext.redaction import redact, secrets_in_environment
from trl_ext.runs.files import read_versioned, write_versioned
from trl_ext.server.events import EventWriter
from trl_ext.server.watching import FORMAT_VERSION, Watcher

EXIT, LOG = "exit.json", "log.txt"
POLL_INTERVAL, LONGEST_LINE = 0.5, 10_000


def run(folder: Path, command: list[str]) -> None:
    events, secrets, is_stopped = EventWriter(folder), secrets_in_environment(), threading.Event()
    (folder / LOG).touch()
    watcher, printed = Watcher(folder, events), list[bytes]()
    process: Any = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE)

    def stop(*_: object) -> None:
        is_stopped.set()
        process.terminate()

    def keep_log(stream: IO[bytes]) -> None:
        for raw in stream:
            text = redact(raw.decode(errors="replace"), secrets).rstrip()
            line = text.rpartition("\r")[2][:LONGEST_LINE]  # of a progress bar, only its last state
            if line:
                with suppress(OSError), (folder / LOG).open("a", encoding="utf-8") as log:
                    log.write(line + "\n")
                    events.write("log", line)

    signal.signal(signal.SIGTERM, stop)
    readers = [
        threading.Thread(target=keep_log, args=[process.stderr], daemon=True),
        threading.Thread(target=printed.extend, args=[process.stdout], daemon=True),
    ]
    for reader in readers:
        reader.start()
    status = None
    while status is None:
        with suppress(subprocess.TimeoutExpired):
            status = process.wait(POLL_INTERVAL)
        with suppress(OSError, InputError, ValueError):  # a full disk, or a file set aside, must not end the job
            watcher.poll()
    for reader in readers:
        reader.join(5)  # a child of the command may still hold the pipe
    outcome: dict[str, Any] = {"status": status, "was_stopped": is_stopped.is_set()}
    if status:
        outcome["error"] = why_it_failed(status, folder / LOG)
    # The result is the last JSON object on standard output. Libraries such as NCCL print there too.
    for line in printed:
        with suppress(ValueError):
            outcome["result"] = json.loads(line) if line.startswith(b"{") else outcome.get("result")
    write_versioned(folder / EXIT, FORMAT_VERSION, outcome)


def read_exit(folder: Path) -> dict[str, Any]:
    return read_versioned(folder / EXIT, FORMAT_VERSION)


if __name__ == "__main__":
    run(Path(sys.argv[1]), sys.argv[2:])
