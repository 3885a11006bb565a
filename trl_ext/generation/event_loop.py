"""One event loop for all tools, environments and rewards, since an async client is bound to the first that uses it."""

import asyncio
import threading
from collections.abc import Awaitable
from concurrent.futures import Future
from contextlib import suppress
from functools import cache
from typing import TypeVar

T = TypeVar("T")

_starting = threading.Lock()


def in_event_loop(awaitable: Awaitable[T]) -> Future[T]:
    async def run() -> T:
        return await awaitable

    with _starting:  # tools call from many threads at once, and `cache` would let each start a loop
        loop = _event_loop()
    return asyncio.run_coroutine_threadsafe(run(), loop)


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()

    def run() -> None:
        while True:
            with suppress(SystemExit):  # asyncio also hands it to whoever waits for the function that raised it
                loop.run_forever()

    threading.Thread(target=run, daemon=True, name="async functions").start()
    return loop
