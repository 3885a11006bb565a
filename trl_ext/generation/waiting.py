"""Wait for a user's tool, environment or reward, sync or async, without waiting for ever."""

import inspect
import signal
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

from trl_ext.generation.event_loop import in_event_loop

T = TypeVar("T")


class Overdue(BaseException):
    """Not an `Exception`, so that a reward's own `except Exception` cannot turn it into a score."""


class Call:
    """A function running in a thread of its own. Past the deadline, an async one is cancelled and any other runs on."""

    def __init__(self, function: Callable[[], Any], timeout: float) -> None:
        self._timeout, self._deadline = timeout, time.monotonic() + timeout
        self._future = in_own_thread(lambda: self._run(function))

    def result(self) -> Any:
        try:
            return result_within(self._seconds_left(), self._future)
        except Overdue:
            raise TimeoutError(f"no result within {self._timeout:g} seconds") from None

    def _seconds_left(self) -> float:
        return max(0, self._deadline - time.monotonic())

    def _run(self, function: Callable[[], Any]) -> Any:
        try:
            result = function()
            return result_within(self._seconds_left(), in_event_loop(result)) if inspect.isawaitable(result) else result
        except (Exception, Overdue):
            raise
        except BaseException as error:  # even `sys.exit` in a tool must not end the run
            raise RuntimeError(repr(error)) from error


def call_within(seconds: float | None, function: Callable[[], T]) -> T:
    """Call `function`, and raise `Overdue` if it takes too long.

    The call stays on the main thread where it can, since libraries such as math-verify set signal handlers.

    Compiled code that holds the GIL is interrupted only once it returns.
    """
    if seconds is None:
        return function()
    if threading.current_thread() is not threading.main_thread() or not hasattr(signal, "pthread_kill"):
        return result_within(seconds, in_own_thread(function))
    done, caller = threading.Event(), threading.get_ident()
    running = True

    def interrupt(*_: Any) -> None:
        if running:
            raise Overdue

    def watch() -> None:
        pause = seconds
        while not done.wait(pause):
            # The function may use SIGALRM itself. SIGURG is ignored by default, so a late one does no harm.
            signal.pthread_kill(caller, signal.SIGURG)
            pause = 1.0  # keep interrupting, in case the function's clean-up hangs too

    previous = signal.signal(signal.SIGURG, interrupt)
    try:
        threading.Thread(target=watch, daemon=True).start()
        return function()
    finally:
        running = False
        done.set()
        signal.signal(signal.SIGURG, previous or signal.SIG_DFL)


def result_within(seconds: float | None, future: Future[T]) -> T:
    if not wait([future], seconds).done:
        future.cancel()
        raise Overdue
    return future.result()


def map_in_threads(function: Callable[[Any], T], items: Iterable[Any], workers: int) -> list[T]:
    """After an error or an interrupt, the items not yet begun are dropped."""
    if workers == 1:  # no pool, since Python waits at exit for a pool's threads
        return list(map(function, items))
    pool = ThreadPoolExecutor(workers)
    try:
        return list(pool.map(function, items))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def in_own_thread(function: Callable[[], T]) -> Future[T]:
    """Uses a daemon thread, because Python waits at exit for a pool's threads, even for one that hangs."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
