"""Write a file atomically: a reader sees the old file or the new one, never a part."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

RETRY_PAUSES = (0.05, 0.2, 1, 3)  # seconds


@contextmanager
def replacing(path: Path, *, sync: bool = True) -> Iterator[Path]:
    """Yield a temporary path beside `path`, and rename it to `path` if the block succeeds.

    The block must write the temporary file and close it. If the block fails, any earlier file stays as it was.

    Args:
        sync: Flush the file to the disk first, so that it is whole after a power cut too. A cache that checks its
            entries can save that time.
    """
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")  # several processes may write the same file
    try:
        yield partial
        if sync:
            with partial.open("r+b") as file:
                os.fsync(file.fileno())
        _rename(partial, path)
    except BaseException:
        with suppress(OSError):
            partial.unlink()
        raise


def _rename(partial: Path, path: Path) -> None:
    for pause in RETRY_PAUSES:
        with suppress(PermissionError):  # Windows refuses while a reader has `path` open
            partial.replace(path)
            return
        time.sleep(pause)
    partial.replace(path)
