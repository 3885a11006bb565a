"""Wait for a user's function, sync or async, without waiting for ever."""

import signal
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

T = TypeVar("T")


class Overdue(BaseException):
    """Not an `Exception`, so that a reward's own `except Exception` cannot turn it into a score."""


def call_within(seconds: float | None, function: Callable[[], T]) -> T:
    """The call stays on the main thread where it can, since math-verify and its like set signal handlers.

    Compiled code that keeps the interpreter's lock is interrupted only once it returns.
    """
    if seconds is None:
        return function()
    if threading.current_thread() is not threading.main_thread() or not hasattr(signal, "pthread_kill"):
        return result_within(seconds, _in_own_thread(function))
    done, caller = threading.Event(), threading.get_ident()
    running = True

    def interrupt(*_: Any) -> None:
        if running:
            raise Overdue

    def watch() -> None:
        pause = seconds
        while not done.wait(pause):
            signal.pthread_kill(caller, signal.SIGURG)  # SIGALRM may be the reward's own, and this one is harmless late
            pause = 1.0  # again, in case its clean-up hangs too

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
    if workers == 1:  # Python would wait for a thread when it exits
        return list(map(function, items))
    pool = ThreadPoolExecutor(workers)
    try:
        return list(pool.map(function, items))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _in_own_thread(function: Callable[[], T]) -> Future[T]:
    """A pool would wait for a hung call when Python exits."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
