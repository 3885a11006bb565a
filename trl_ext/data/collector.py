"""Keep Python's garbage collector from walking all that torch has imported."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def old_objects_unscanned() -> Iterator[None]:
    """Thousands of rows at a time set off full collections, each of which would take tenths of a second."""
    if gc.get_freeze_count():
        yield
        return
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
