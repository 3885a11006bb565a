"""Take requests from many threads to one model, and pay for each only once."""

import json
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from itertools import count
from queue import Empty, PriorityQueue

import xxhash

from trl_ext.generation.chat import Ask, ChatModel, Reply
from trl_ext.generation.endpoints import PROBE, Endpoint, EndpointError, is_all_reasoning
from trl_ext.synthesis.journal import Journal
from trl_ext.synthesis.models import identity_of
from trl_ext.synthesis.progress import Progress

SETTLING = 0.02  # seconds without a new request, after which a local batch will not grow
LAST_REPLIES, WHEN_INTERRUPTED = 30.0, 5.0  # seconds to wait for calls in flight, once the run is stopping

_Waiting = tuple[int, int, bytes, Ask | None]


class Stopped(Exception):
    """The run is ending."""


class OutOfTokens(Exception):
    pass


class Caller:
    """An endpoint is called from threads of its own. A local model runs in `serve_batch`, where Ctrl-C reaches it."""

    def __init__(self, model: ChatModel, journal: Journal, progress: Progress, token_budget: int | None) -> None:
        self.model, self.is_local = model, not isinstance(model, Endpoint)
        self._journal, self._progress, self._budget = journal, progress, token_budget
        self._identity, self._order = identity_of(model, journal), count()
        self._waiting: PriorityQueue[_Waiting] = PriorityQueue()
        self._open: dict[bytes, Future[Reply]] = {}
        self._lock, self._is_closed = threading.Lock(), False
        threads = 0 if self.is_local else model.workers
        self._threads = [threading.Thread(target=self._work, daemon=True) for _ in range(threads)]
        for thread in self._threads:
            thread.start()

    def submit(self, ask: Ask, attempt: int, urgency: int) -> Future[Reply]:
        """Each `attempt` at one request is a call of its own."""
        key = _digest([self._identity, vars(ask), attempt])
        future: Future[Reply] = Future()
        with self._lock:
            if self._is_closed:
                raise Stopped
            saved = self._journal.get(key)
            while saved and self._deserves_more_room(ask, saved):
                key = _digest(key.hex())
                saved = self._journal.get(key)
            if key in self._open:
                return self._open[key]
            if saved:
                self._progress.count_call(saved, is_reused=True)
                future.set_result(saved)
            else:
                self._open[key] = future
                self._waiting.put((-urgency, next(self._order), key, ask))
        return future

    def serve_batch(self) -> bool:
        """Returns whether there was anything to do."""
        size = 0
        while self.is_local and size < (size := self._waiting.qsize()) < self.model.batch_size:
            time.sleep(SETTLING)
        batch: list[_Waiting] = []
        with suppress(Empty):
            while size and len(batch) < self.model.batch_size:
                batch.append(self._waiting.get_nowait())
        if batch:
            self._call(batch)
        return bool(batch)

    def __enter__(self) -> "Caller":
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        with self._lock:
            self._is_closed = True
            for future in self._open.values():
                future.set_exception(Stopped())
            self._open.clear()
        for _ in self._threads:
            self._waiting.put((0, next(self._order), b"", None))
        deadline = time.monotonic() + (WHEN_INTERRUPTED if isinstance(error, KeyboardInterrupt) else LAST_REPLIES)
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))

    def _deserves_more_room(self, ask: Ask, saved: Reply) -> bool:
        """`reasoning_tokens` is no part of a key, so that raising it repeats only the calls that it cut short."""
        room = self.model.reasoning_tokens
        return bool(room) and is_all_reasoning(saved) and saved.output_tokens < (ask.max_tokens or 0) + room

    def _work(self) -> None:
        while (waiting := self._waiting.get()) and not self._is_closed:
            self._call([waiting])

    def _replies(self, asks: list[Ask]) -> list[Reply]:
        """An outage ends the run. One request that always fails, while the server answers others, does not."""
        try:
            return self.model.reply(asks)
        except EndpointError:
            self.model.reply([replace(asks[0], messages=PROBE)])
        try:
            return self.model.reply(asks)
        except EndpointError as error:
            return [Reply("", refusal=str(error))]

    def _call(self, batch: list[_Waiting]) -> None:
        asks = {key: ask for *_, key, ask in batch if ask}
        outcomes: dict[bytes, Reply | Exception] = {}
        try:
            if self._budget and self._journal.tokens >= self._budget:
                raise OutOfTokens
            for key, reply in zip(asks, self._replies(list(asks.values())), strict=True):
                if reply.input_tokens or not reply.refusal:  # a refusal that cost nothing may pass
                    self._journal.put(key, reply)
                self._progress.count_call(reply, is_reused=False)
                outcomes[key] = reply
        except Exception as error:  # whoever waits for the reply raises it
            outcomes = dict.fromkeys(asks, error)
        with self._lock:
            for key, outcome in outcomes.items():
                if future := self._open.pop(key, None):
                    future.set_exception(outcome) if isinstance(outcome, Exception) else future.set_result(outcome)


def _digest(value: object) -> bytes:
    return xxhash.xxh3_128_digest(json.dumps(value, sort_keys=True).encode())
