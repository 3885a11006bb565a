"""Start and stop jobs. Running jobs are found among the system's processes, so a restarted server takes them over."""

import asyncio
import math
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from trl_ext.errors import logger
from trl_ext.server import noting, runner
from trl_ext.server.config import ServerConfig
from trl_ext.server.noting import JOB_VARIABLE
from trl_ext.server.outcomes import ending_of, ran_out_of_tokens, warnings_of
from trl_ext.server.products import has_made
from trl_ext.server.store import ACTIVE, UNFINISHED, JobRecord, JobStore

ENVIRONMENT = {"PYTHONUNBUFFERED": "1", "PYTHONUTF8": "1", "TQDM_DISABLE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
TICK = 0.1


def environment_in(root: Path) -> dict[str, str]:
    """The environment of a job or a helper. Uploaded rows may name image files, so media are confined to `root`."""
    return os.environ | ENVIRONMENT | {"TRL_EXT_MEDIA_ROOT": str(root.resolve())}


class Scheduler:
    def __init__(self, config: ServerConfig, root: Path, store: JobStore) -> None:
        self._config, self._root, self._store = config, root, store
        self._runners: dict[str, psutil.Process] = {}
        self._deadlines: dict[str, float] = {}
        for job in store.with_status(*ACTIVE):
            for process in self._processes(job):
                with suppress(psutil.Error):
                    if runner.__name__ in process.cmdline():
                        self._runners[job.id] = process

    def folder(self, job: JobRecord) -> Path:
        return self._root / "jobs" / job.id

    async def run(self) -> None:
        while True:
            try:
                self._supervise(is_closing=False)
                self._start_next()
            except Exception:  # such as a full disk, which may pass
                logger.exception("The queue is held up.")
                await asyncio.sleep(5)
            await asyncio.sleep(TICK)

    async def close(self) -> None:
        """Have the running jobs save and stop, and put them back into the queue."""
        if self._runners:
            logger.info("Waiting for the running jobs to save. They go on when the server starts again.")
        while self._store.with_status(*ACTIVE):
            self._supervise(is_closing=True)
            await asyncio.sleep(TICK)

    def _supervise(self, is_closing: bool) -> None:
        for job in self._store.with_status(*ACTIVE):
            process = self._runners.get(job.id)
            if not _is_alive(process):
                self._record_exit(job)
            elif process and (is_closing or job.status == "cancelling"):
                if job.id not in self._deadlines:
                    self._deadlines[job.id] = time.monotonic() + self._config.stop_seconds
                    with suppress(psutil.Error):
                        process.terminate()
                elif time.monotonic() > self._deadlines[job.id]:
                    self._kill(job)

    def _record_exit(self, job: JobRecord) -> None:
        self._kill(job)
        was_watched, was_terminated = self._runners.pop(job.id, None), self._deadlines.pop(job.id, None)
        outcome = runner.read_exit(self.folder(job))
        # An export appears whole, and cannot be made a second time.
        is_exported = job.kind == "export" and (self._root / job.output).exists()
        if outcome.get("status") == 0 or is_exported or ran_out_of_tokens(job, self._root):
            self._store.save(job, **ending_of(job, self._root))
        elif job.status == "cancelling":
            self._store.save(job, status="cancelled", warnings=warnings_of(job, self._root))
        elif was_terminated or outcome.get("was_stopped") or not (outcome or was_watched):
            # The job was stopped from outside, or vanished while no server ran, as when the machine restarts.
            self._store.save(job, status="queued")
        else:
            error = outcome.get("error", "Its process was killed.")
            self._store.save(job, status="failed", error=error, warnings=warnings_of(job, self._root))

    def _start_next(self) -> None:
        if len(self._runners) >= self._config.parallel_jobs:
            return
        for job in self._store.with_status("queued"):
            others = [other for other in map(self._store.job, job.needs) if other]
            ready = [other.id for other in others if has_made(other, job.inputs, self._root)]
            awaited = [other.id for other in others if other.status in UNFINISHED]
            if lost := [name for name in job.needs if name not in ready + awaited]:
                self._store.save(job, status="failed", error=f"It needs the job {lost[0]}, which did not complete.")
            elif not awaited:
                partial = [other.id for other in others if other.status == "stopped"]
                self._start(job, [f"Its data is from the job {name}, which stopped early." for name in partial])
                return

    def _start(self, job: JobRecord, warnings: list[str]) -> None:
        folder, count = self.folder(job), self._config.processes if job.kind == "train" else 1
        launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={count}"] if count > 1 else []
        command = [sys.executable, *launcher, "-m", noting.__name__, *job.arguments, "--json"]
        stop_seconds = str(math.ceil(self._config.stop_seconds))
        try:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / runner.EXIT).unlink(missing_ok=True)
            self._store.save(job, status="running", error=None, warnings=warnings)
            self._runners[job.id] = psutil.Popen(
                [sys.executable, "-m", runner.__name__, str(folder), *command],
                cwd=self._root,
                env=environment_in(self._root)
                | {JOB_VARIABLE: str(folder), "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": stop_seconds},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                start_new_session=True,
            )
        except OSError as error:
            self._store.save(job, status="failed", error=f"It could not start: {error}")

    def _processes(self, job: JobRecord) -> list[psutil.Process]:
        processes, folder = psutil.process_iter(["environ"]), str(self.folder(job))
        return [process for process in processes if (process.info["environ"] or {}).get(JOB_VARIABLE) == folder]

    def _kill(self, job: JobRecord) -> None:
        for process in self._processes(job):
            with suppress(psutil.Error):
                process.kill()


def _is_alive(process: psutil.Process | None) -> bool:
    if isinstance(process, psutil.Popen):
        return process.poll() is None
    try:
        return process is not None and process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
