"""Send many requests to a vLLM server at once, and tell a request that is queued from one that is stuck."""

import asyncio
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import httpx2
from anyio.from_thread import start_blocking_portal

from trl_ext.generation.vllm.client import Client, Failure, as_failure

MAX_REQUESTS = 256  # in flight from one process, each on a connection of its own
LONGEST_POLL = 15.0  # seconds between looks at the server's counters
COUNTERS = ("vllm:generation_tokens_total", "vllm:prompt_tokens_total")

Request = Callable[[], tuple[str, Any]]  # builds a route and a body, just before they are sent


def call_all(client: Client, requests: Sequence[Request], is_done: Callable[[Any], bool]) -> list[Any]:
    """Send all requests, and return the replies in order. The timeout counts only time without progress on the server.

    An error or an interrupt closes all connections, upon which vLLM drops their requests.
    """
    with start_blocking_portal() as portal:  # a loop in a thread of its own, since a notebook's is running already
        return portal.call(_RequestPool(client, is_done).run, requests)


class _RequestPool:
    def __init__(self, client: Client, is_done: Callable[[Any], bool]) -> None:
        self._client, self._is_done = client, is_done
        self._replies: dict[int, Any] = {}
        self._last_progress = time.monotonic()

    async def run(self, requests: Sequence[Request]) -> list[Any]:
        pending = enumerate(requests)
        try:
            async with asyncio.TaskGroup() as group:
                watcher = group.create_task(self._watch())
                await asyncio.gather(*(group.create_task(self._work(pending)) for _ in requests[:MAX_REQUESTS]))
                watcher.cancel()
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return [self._replies[index] for index in range(len(requests))]

    async def _work(self, pending: Iterator[tuple[int, Request]]) -> None:
        # Each worker has its own client, since a shared pool would scan all its connections for every request.
        async with httpx2.AsyncClient(**self._client.connection_options, timeout=None) as http:
            for index, request in pending:
                route, body = await asyncio.to_thread(request)  # it may have images to encode
                self._replies[index] = await self._call(http, route, body)
                self._last_progress = time.monotonic()

    async def _call(self, http: httpx2.AsyncClient, route: str, body: Any) -> Any:
        for pause in self._client.pauses():
            await asyncio.sleep(pause)
            try:
                return self._client.read(route, await self._send(http, route, body), self._is_done)
            except Failure as failure:
                reason = str(failure)
        raise self._client.gave_up(route, reason)

    async def _send(self, http: httpx2.AsyncClient, route: str, body: Any) -> httpx2.Response:
        timeout, began = self._client.timeout, time.monotonic()
        sending = asyncio.create_task(http.post(route, json=body))
        try:
            while not sending.done():
                seconds_left = max(began, self._last_progress) + timeout - time.monotonic()
                if seconds_left <= 0:
                    raise Failure(f"it made no progress for {timeout:g} seconds, which `vllm_request_timeout` sets")
                await asyncio.wait([sending], timeout=seconds_left)
            with as_failure(timeout):
                return sending.result()
        finally:
            sending.cancel()
            await asyncio.gather(sending, return_exceptions=True)

    async def _watch(self) -> None:
        """Poll the server's token counters, which also show progress on unfinished and other processes' requests."""
        interval, before = min(self._client.timeout / 4, LONGEST_POLL), None
        async with httpx2.AsyncClient(**self._client.connection_options, timeout=self._client.timeout) as http:
            while True:
                await asyncio.sleep(interval)
                with suppress(httpx2.RequestError):
                    lines = (await http.get("/metrics")).text.splitlines()
                    counts = [line for line in lines if line.startswith(COUNTERS)]
                    if before is not None and counts != before:
                        self._last_progress = time.monotonic()
                    before = counts
