"""Keep Python's garbage collector from walking all that torch has imported."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

# Whether we or the program have called `gc.freeze`. It is remembered, because `gc.get_freeze_count` is slow.
_is_frozen = False


@contextmanager
def old_objects_unscanned() -> Iterator[None]:
    """Hide the objects that exist now from the garbage collector for the duration of the block.

    Encoding thousands of rows at a time sets off full collections, each of which would take tenths of a second.
    """
    global _is_frozen
    was_frozen = _is_frozen or gc.get_freeze_count() > 0
    _is_frozen = True
    if was_frozen:
        yield
        return
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
        _is_frozen = False
