"""Run model-written Python against tests, under bubblewrap.

The code has no network, no environment and none of the user's files, and cannot start a process or a thread. Its
output is thrown away. The tests run in a second sandbox, which alone gives the verdict. The solution never sees them,
and what it returns reaches them as `sandbox_worker.py` describes. Both share the machine's kernel.
"""

import json
import math
import os
import selectors
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import IO, Any

from trl_ext.errors import InputError
from trl_ext.rewards.seccomp import compiled_filter

SCRATCH_BYTES = 16 * 2**20
START_SECONDS = 60
OPT_OUT = (
    "To run model-written code with all your files, network and rights instead, name the reward `code_unsandboxed`."
)


@dataclass(frozen=True)
class Sandbox:
    timeout: float
    memory_mb: int
    isolated: bool

    def passes(self, solution: str, tests: str, helpers: str = "", entry_point: str = "") -> bool:
        """`helpers` runs before the tests, on their side. `entry_point` is the solution's, whatever they define."""
        with ExitStack() as stack:
            with ExitStack() as ends:  # once ours are closed, each side notices when the other has gone
                questions, answers = _pipe(ends), _pipe(ends)
                solver = self._start(stack, questions[0], answers[1])
                tester = self._start(stack, answers[0], questions[1])
            self._send_job(solver, {"solution": solution, "reading": questions[0], "writing": answers[1]})
            job = {"tests": tests, "helpers": helpers, "entry_point": entry_point}
            verdict = self._send_job(tester, job | {"reading": answers[0], "writing": questions[1]})
            assert tester.stdout
            return (verdict or _read(tester.stdout, self.timeout)) == b"passed"

    def _send_job(self, process: subprocess.Popen[bytes], job: dict[str, Any]) -> bytes:
        """Give a worker its job, wait until it has started, and return any output that follows its start signal.

        A sandbox that does not start raises, so that it is not mistaken for a wrong solution.
        """
        limits = {"RLIMIT_CPU": math.ceil(self.timeout) + 1, "RLIMIT_FSIZE": SCRATCH_BYTES, "RLIMIT_CORE": 0}
        limits |= {"RLIMIT_NOFILE": 64} | ({"RLIMIT_AS": self.memory_mb * 2**20} if sys.platform == "linux" else {})
        assert process.stdin and process.stdout
        with suppress(BrokenPipeError), process.stdin:
            process.stdin.write(json.dumps(job | {"limits": limits}).encode())
        output = b""
        while b"\0" not in output:
            chunk = _read(process.stdout, START_SECONDS)
            if not chunk:
                break
            output += chunk
        error_text, started, rest = output.partition(b"\0")
        if not started:
            reason = error_text.decode(errors="replace").strip() or "it gave no reason"
            advice = f"\n{OPT_OUT}" if self.isolated else ""
            raise InputError(f"The sandbox for code does not start: {reason}{advice}")
        return rest

    def _start(self, stack: ExitStack, *files: int) -> subprocess.Popen[bytes]:
        python = os.path.realpath(getattr(sys, "_base_executable", sys.executable))  # outside any virtual environment
        worker = Path(__file__).with_name("sandbox_worker.py").read_text(encoding="utf-8")
        command = [python, "-S", "-P", "-B", "-X", "utf8", "-c", worker]
        libraries = str(Path(sys.base_prefix, "lib").resolve())
        folder = None
        if self.isolated:
            rules = stack.enter_context(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
            rules.write(compiled_filter() if sys.platform == "linux" else b"")
            rules.seek(0)
            files += (rules.fileno(),)
            command = [*_bubblewrap(python, libraries), "--seccomp", str(rules.fileno()), *command]
        else:
            folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd=folder,
            env={"PYTHONHASHSEED": "0", "LD_LIBRARY_PATH": libraries},  # without /proc, $ORIGIN finds no library
            pass_fds=files,
            start_new_session=True,
        )
        stack.enter_context(process)
        stack.callback(_end, process)
        return process


def _pipe(stack: ExitStack) -> tuple[int, int]:
    ends = os.pipe()
    for end in ends:
        stack.callback(os.close, end)
    return ends


def _bubblewrap(python: str, libraries: str) -> list[str]:
    if (program := shutil.which("bwrap")) is None:
        raise InputError(f"Code runs in bubblewrap, which needs Linux. Install it: apt install bubblewrap\n{OPT_OUT}")
    command = [program, "--unshare-all", "--unshare-user", "--cap-drop", "ALL", "--die-with-parent"]
    # Not all of /usr, where containers often keep the user's project.
    system = ("/usr/lib", "/usr/lib64", "/lib", "/lib64", "/etc/ld.so.cache")
    for path in dict.fromkeys([*system, libraries, str(Path(os.__file__).parent.resolve()), python]):
        command += ["--ro-bind-try", path, path]
    for device in ("/dev/null", "/dev/urandom"):
        command += ["--dev-bind", device, device]
    scratch = ["--size", str(SCRATCH_BYTES), "--tmpfs"] if _can_limit_scratch(program) else ["--dir"]
    return [*command, *scratch, "/tmp", "--chdir", "/tmp", "--remount-ro", "/"]


@cache
def _can_limit_scratch(program: str) -> bool:
    return b"--size" in subprocess.run([program, "--help"], capture_output=True, check=False).stdout


def _read(pipe: IO[bytes], seconds: float) -> bytes:
    """Read what is available. Returns no bytes if the pipe is closed, or stays silent for `seconds`."""
    with selectors.DefaultSelector() as selector:
        selector.register(pipe, selectors.EVENT_READ)
        return os.read(pipe.fileno(), 4096) if selector.select(seconds) else b""


def _end(process: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError, PermissionError):  # macOS raises the latter for a group that has ended
        os.killpg(process.pid, signal.SIGKILL)
