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
STOP_TIMEOUT, INTERRUPT_TIMEOUT = 30.0, 5.0  # seconds to wait for calls in flight, once the run is stopping

_Waiting = tuple[int, int, bytes, Ask | None]  # minus the priority, order of arrival, journal key, request


class Stopped(Exception):
    """The run is ending."""


class OutOfTokens(Exception):
    """The `token_budget` is spent."""


class Caller:
    """Queues the requests to one model, and answers from the journal those that were made before.

    An endpoint is called from worker threads. A local model runs in `serve_batch`, on the run's own thread, where
    Ctrl-C reaches it.
    """

    def __init__(self, model: ChatModel, journal: Journal, progress: Progress, token_budget: int | None) -> None:
        self.model, self.is_local = model, not isinstance(model, Endpoint)
        self._journal, self._progress, self._budget = journal, progress, token_budget
        self._identity, self._order = identity_of(model, journal), count()
        self._waiting: PriorityQueue[_Waiting] = PriorityQueue()
        self._in_flight: dict[bytes, Future[Reply]] = {}
        self._lock, self._is_closed = threading.Lock(), False
        threads = 0 if self.is_local else model.workers
        self._threads = [threading.Thread(target=self._work, daemon=True) for _ in range(threads)]
        for thread in self._threads:
            thread.start()

    def submit(self, ask: Ask, attempt: int, priority: int) -> Future[Reply]:
        """Queue a request, unless its reply is saved or on its way. Another `attempt` number makes a new call."""
        key = _digest([self._identity, vars(ask), attempt])
        future: Future[Reply] = Future()
        with self._lock:
            if self._is_closed:
                raise Stopped
            saved = self._journal.get(key)
            while saved and self._needs_more_reasoning_tokens(ask, saved):
                key = _digest(key.hex())
                saved = self._journal.get(key)
            if key in self._in_flight:
                return self._in_flight[key]
            if saved:
                self._progress.count_call(saved, is_reused=True)
                future.set_result(saved)
            else:
                self._in_flight[key] = future
                self._waiting.put((-priority, next(self._order), key, ask))
        return future

    def serve_batch(self) -> bool:
        """Run one batch of waiting requests on a local model. Returns whether there was any."""
        if not self.is_local:
            return False
        previous_size, size = 0, self._waiting.qsize()
        while previous_size < size < self.model.batch_size:  # wait for as long as the batch keeps growing
            time.sleep(SETTLING)
            previous_size, size = size, self._waiting.qsize()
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
            for future in self._in_flight.values():
                future.set_exception(Stopped())
            self._in_flight.clear()
        for _ in self._threads:
            self._waiting.put((0, next(self._order), b"", None))
        deadline = time.monotonic() + (INTERRUPT_TIMEOUT if isinstance(error, KeyboardInterrupt) else STOP_TIMEOUT)
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))

    def _needs_more_reasoning_tokens(self, ask: Ask, saved: Reply) -> bool:
        """Whether a saved reply was cut off in its reasoning, under a lower limit than the present one.

        `reasoning_tokens` is not in the journal's key, so raising it repeats only the calls that it cut short.
        """
        room = self.model.reasoning_tokens
        return bool(room) and is_all_reasoning(saved) and saved.output_tokens < (ask.max_tokens or 0) + room

    def _work(self) -> None:
        while (waiting := self._waiting.get()) and not self._is_closed:
            self._call([waiting])

    def _replies(self, asks: list[Ask]) -> list[Reply]:
        """Call the model. After a failure, a probe tells an outage from a bad request.

        If the probe fails too, its error ends the run. Otherwise the request gets one more try, and then counts as
        refused.
        """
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
                if reply.input_tokens or not reply.refusal:  # a free refusal may be temporary, so it is not saved
                    self._journal.put(key, reply)
                self._progress.count_call(reply, is_reused=False)
                outcomes[key] = reply
        except Exception as error:  # whoever waits for the reply raises it
            outcomes = dict.fromkeys(asks, error)
        with self._lock:
            for key, outcome in outcomes.items():
                future = self._in_flight.pop(key, None)
                if future is None:
                    continue
                if isinstance(outcome, Exception):
                    future.set_exception(outcome)
                else:
                    future.set_result(outcome)


def _digest(value: object) -> bytes:
    return xxhash.xxh3_128_digest(json.dumps(value, sort_keys=True).encode())
