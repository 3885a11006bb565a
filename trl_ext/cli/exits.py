import sys
from collections.abc import Iterator
from contextlib import contextmanager

from trl_ext.errors import InputError


@contextmanager
def clean_exit() -> Iterator[None]:
    """Exit with 2 if the input is wrong and 1 if the system is, without a traceback. A bug keeps its traceback."""
    try:
        yield
    except (InputError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(1)
