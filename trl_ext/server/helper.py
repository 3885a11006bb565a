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

    def __init__(self, root: Path, idle: float, timeout: float | None) -> None:
        self._root, self._idle, self._timeout = root, idle, timeout
        self._lock = asyncio.Lock()
        self._process: asyncio.subprocess.Process | None = None
        self._timer: asyncio.TimerHandle | None = None

    async def call(self, function: str, **arguments: Any) -> Any:
        return [message async for message in self.messages(function, **arguments)][-1]["result"]

    async def messages(self, function: str, **arguments: Any) -> AsyncGenerator[dict[str, Any], None]:
        """Call a function, and yield its messages: any number with a `piece`, and then one with the `result`."""
        async with self._lock:
            process, message = await self._started(), {"piece": None}
            try:
                process.stdin.write(json.dumps([function, arguments]).encode() + b"\n")
                while "piece" in message:
                    line = await asyncio.wait_for(process.stdout.readline(), self._timeout)
                    if not line:
                        raise Refusal(500, "crashed", "The process that did this ended, perhaps for want of memory.")
                    message = json.loads(line)
                    if "refusal" in message:
                        raise Refusal(*message["refusal"])
                    yield message
            except TimeoutError:
                raise Refusal(408, "timeout", f"This took over {self._timeout:g} seconds.") from None
            finally:
                if "piece" in message:  # the process is still working on a call whose caller has gone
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
