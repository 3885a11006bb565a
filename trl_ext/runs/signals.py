"""Turn SIGTERM and Ctrl-C into a request to stop."""

import signal
import threading
from typing import Any


class StopRequest:
    def __init__(self) -> None:
        self.signal = 0  # the number of the signal received, or 0
        self._previous_handlers: dict[int, Any] = {}

    def listen(self) -> None:
        self.signal = 0
        if threading.current_thread() is threading.main_thread():  # only the main thread may set a handler
            self._previous_handlers = {
                number: signal.signal(number, self._note) for number in (signal.SIGINT, signal.SIGTERM)
            }

    def close(self) -> None:
        for number, handler in self._previous_handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        self._previous_handlers = {}

    def _note(self, number: int, _: Any) -> None:
        # Only a person repeats Ctrl-C. SIGTERM often comes twice, from a scheduler and from a launcher.
        if number == self.signal == signal.SIGINT:
            raise KeyboardInterrupt
        self.signal = number
