"""Have a process beside the server do what needs torch or reads users' files, so the server stays small and quick."""

import asyncio
import json
import sys
from collections.abc import AsyncGenerator
from contextlib import suppress
from pathlib import Path
from typing import Any

from trl_ext.server.refusals import Refusal
from trl_ext.server.scheduler import environment_in

LONGEST_LINE = 2**27


class Helper:
    """Calls the functions of `server.work`, one at a time. Its process ends after `idle` seconds without a call."""

    def __init__(self, root: Path, idle: float, patience: float | None) -> None:
        self._root, self._idle, self._patience = root, idle, patience
        self._lock = asyncio.Lock()
        self._process: asyncio.subprocess.Process | None = None
        self._timer: asyncio.TimerHandle | None = None

    async def call(self, function: str, **arguments: Any) -> Any:
        return [message async for message in self.messages(function, **arguments)][-1]["result"]

    async def messages(self, function: str, **arguments: Any) -> AsyncGenerator[dict[str, Any], None]:
        """Any number of `piece`s, and then the `result`."""
        async with self._lock:
            process, message = await self._started(), {"piece": None}
            try:
                process.stdin.write(json.dumps([function, arguments]).encode() + b"\n")
                while "piece" in message:
                    if not (line := await asyncio.wait_for(process.stdout.readline(), self._patience)):
                        raise Refusal(500, "crashed", "The process that did this ended, perhaps for want of memory.")
                    if "refusal" in (message := json.loads(line)):
                        raise Refusal(*message["refusal"])
                    yield message
            except TimeoutError:
                raise Refusal(408, "timeout", f"This took over {self._patience:g} seconds.") from None
            finally:
                if "piece" in message:  # it is still at work, and nobody is listening
                    self.close()
                self._timer = asyncio.get_running_loop().call_later(self._idle, self.close)

    def close(self) -> None:
        if self._process:
            with suppress(ProcessLookupError):
                self._process.kill()
        self._process = None

    async def _started(self) -> Any:
        if self._timer:
            self._timer.cancel()
        if self._process is None or self._process.returncode is not None:
            self._process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-m", "trl_ext.server.work"),
                cwd=self._root,
                env=environment_in(self._root),
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                limit=LONGEST_LINE,
                start_new_session=True,
            )
        return self._process
