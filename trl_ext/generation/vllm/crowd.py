"""Have many requests in flight at a vLLM server, and tell one that waits its turn from one that is stuck."""

import asyncio
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import httpx2
from anyio.from_thread import start_blocking_portal

from trl_ext.generation.vllm.client import Client, Failure, as_failure

MOST_REQUESTS = 256  # in flight from one process, each on a connection of its own
LONGEST_POLL = 15.0  # seconds between looks at the server's counters
COUNTERS = ("vllm:generation_tokens_total", "vllm:prompt_tokens_total")

Request = Callable[[], tuple[str, Any]]  # gives a route and a body, when it is time to send them


def call_all(client: Client, requests: Sequence[Request], is_done: Callable[[Any], bool]) -> list[Any]:
    """The replies, in order. The client's timeout counts only the time in which the server gets nothing done.

    An error or an interrupt closes all connections, upon which vLLM drops their requests.
    """
    with start_blocking_portal() as portal:  # a loop in a thread of its own, since a notebook's is running already
        return portal.call(_Crowd(client, is_done).run, requests)


class _Crowd:
    def __init__(self, client: Client, is_done: Callable[[Any], bool]) -> None:
        self._client, self._is_done = client, is_done
        self._replies: dict[int, Any] = {}
        self._last_progress = time.monotonic()

    async def run(self, requests: Sequence[Request]) -> list[Any]:
        left = enumerate(requests)
        try:
            async with asyncio.TaskGroup() as group:
                watcher = group.create_task(self._watch())
                await asyncio.gather(*(group.create_task(self._work(left)) for _ in requests[:MOST_REQUESTS]))
                watcher.cancel()
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return [self._replies[place] for place in range(len(requests))]

    async def _work(self, left: Iterator[tuple[int, Request]]) -> None:
        # One pool for all would search its connections anew for each request.
        async with httpx2.AsyncClient(**self._client.connection_options, timeout=None) as http:
            for place, request in left:
                route, body = await asyncio.to_thread(request)  # it may have images to encode
                self._replies[place] = await self._call(http, route, body)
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
                patience = max(began, self._last_progress) + timeout - time.monotonic()
                if patience <= 0:
                    raise Failure(f"it made no progress for {timeout:g} seconds, which `vllm_request_timeout` sets")
                await asyncio.wait([sending], timeout=patience)
            with as_failure(timeout):
                return sending.result()
        finally:
            sending.cancel()
            await asyncio.gather(sending, return_exceptions=True)

    async def _watch(self) -> None:
        """Long completions, and those of other processes, show only in the server's counts of tokens."""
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
