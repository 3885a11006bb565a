"""Keep the cache within its size, without taking anything from a running process."""

import atexit
import functools
import os
import re
import time
import uuid
from contextlib import suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from trl_ext.errors import InputError

DEFAULT_GB = 20
USERS = "in-use"  # each process holds a lock in this folder, named by when it began to use the cache
# Nothing else is ever deleted. The cache may have been put among the user's files, which are often named by hashes too.
ENTRY = re.compile(
    r"tokens/[0-9a-f]{32}\.(arrow|json|lock)|media/[0-9a-f]{32}(\.url)?|[a-z]+/[0-9a-f]{32}\.v\d+\.sqlite"
)


def limit_in_bytes() -> float:
    given = os.environ.get("TRL_EXT_CACHE_GB") or str(DEFAULT_GB)
    with suppress(ValueError):
        if float(given) >= 0:
            return float(given) * 1e9
    raise InputError(f"TRL_EXT_CACHE_GB must be a number of gigabytes, or `inf`, and is {given!r}.")


@functools.lru_cache(maxsize=1)
def begin_use(home: Path) -> BaseFileLock:
    """From now until this process ends, what it uses is safe. As it ends, it shrinks the cache."""
    limit = limit_in_bytes()
    (home / USERS).mkdir(exist_ok=True)
    began = int(time.time()) - 2  # the times of files may be that coarse
    lock = FileLock(home / USERS / f"{began}-{uuid.uuid4().hex}.lock", thread_local=False)
    lock.acquire()
    atexit.unregister(shrink)
    atexit.register(shrink, home, limit)
    return lock


def mark_used(path: Path) -> None:
    """Reading alone may leave the access time as it is. The time of change stays, as it tells a file's version."""
    with suppress(OSError):
        os.utime(path, ns=(time.time_ns(), path.stat().st_mtime_ns))


def shrink(home: Path, limit: float) -> None:
    """Delete the entries that were used longest ago, until the rest fit."""
    entries = []
    for path in home.glob("*/*"):
        with suppress(OSError):  # another process may be deleting too
            if ENTRY.fullmatch(f"{path.parent.name}/{path.name}"):
                status = path.stat()
                entries.append((_last_used(status), status.st_size, path))
    excess, safe_since = sum(size for _, size, _ in entries) - limit, _earliest_running(home)
    for _, size, path in sorted(entries):
        if excess <= 0:
            return
        with suppress(OSError):
            if _last_used(path.stat()) < safe_since:  # asked again, as a process may have used it since
                path.unlink()
                excess -= size


def _last_used(status: os.stat_result) -> float:
    return max(status.st_atime, status.st_mtime)


def _earliest_running(home: Path) -> float:
    """When the oldest process that still uses the cache began to. The locks of ended ones are removed."""
    earliest = time.time()
    for path in (home / USERS).glob("*-*.lock"):
        with suppress(OSError, ValueError):
            began = int(path.name.partition("-")[0])
            try:
                with FileLock(path, blocking=False):
                    path.unlink()
            except Timeout:
                earliest = min(earliest, began)
    return earliest
