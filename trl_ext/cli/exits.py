import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from trl_ext.errors import InputError, printable


@contextmanager
def clean_exit() -> Iterator[None]:
    """Exit with 2 if the input is wrong and 1 if the system is, without a traceback. A bug keeps its traceback."""
    try:
        yield
    except BrokenPipeError:  # as in `trl-ext data show ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except (InputError, OSError, FloatingPointError) as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except KeyboardInterrupt as interrupt:
        print(str(interrupt) or "Interrupted.", file=sys.stderr)
        sys.exit(1)


@contextmanager
def stopping_on_sigterm() -> Iterator[None]:
    """Treat SIGTERM like Ctrl-C, so that work is saved and child processes end."""

    def interrupt(*_: object) -> None:
        raise KeyboardInterrupt("Stopped by SIGTERM.")

    earlier = signal.signal(signal.SIGTERM, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, earlier)
