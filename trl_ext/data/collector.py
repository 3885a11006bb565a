"""Keep Python's garbage collector from walking all that torch has imported."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_is_frozen = False  # by us or by the program. It is remembered, since counting frozen objects walks them all.


@contextmanager
def old_objects_unscanned() -> Iterator[None]:
    """Thousands of rows at a time set off full collections, each of which would take tenths of a second."""
    global _is_frozen
    was_frozen, _is_frozen = _is_frozen or gc.get_freeze_count() > 0, True
    if was_frozen:
        yield
        return
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
        _is_frozen = False
