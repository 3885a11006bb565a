"""Where results that can be computed again are kept."""

import atexit
import functools
import os
import shutil
import sqlite3
import tempfile
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import TypeVar

import xxhash

from trl_ext.cache_limit import begin_use, mark_used
from trl_ext.errors import logger

FORMAT_VERSION = 2
KEYS_IN_A_QUERY = 512

T = TypeVar("T")


def cache_home() -> Path:
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("TRL_EXT_CACHE") or caches / "trl_ext").expanduser()


def cache_folder(name: str) -> Path:
    """A writable folder under `TRL_EXT_CACHE`, or a temporary one where that cannot be had."""
    folder = cache_home() / name
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        begin_use(folder.parent)
    except OSError:
        return _temporary_folder_for(folder)
    return folder


@functools.cache
def _temporary_folder_for(folder: Path) -> Path:
    logger.warning(f"Cannot write to {folder}, so nothing is cached between runs. Set TRL_EXT_CACHE to move it.")
    temporary = tempfile.mkdtemp(prefix="trl_ext-")
    atexit.register(shutil.rmtree, temporary, ignore_errors=True)
    return Path(temporary)


class Store:
    """Bytes by key, in one SQLite file for each `owner`. Runs can share it, and memory does not grow with it."""

    def __init__(self, folder: str, owner: str) -> None:
        self.path = cache_folder(folder) / f"{xxhash.xxh3_128_hexdigest(owner.encode())}.v{FORMAT_VERSION}.sqlite"
        mark_used(self.path)

    def get(self, keys: list[bytes]) -> list[bytes | None]:
        return self._transact(lambda database: _find(database, _digests(keys)))

    def put(self, keys: list[bytes], values: list[bytes]) -> None:
        """Add entries. Intact ones are never overwritten, so that a run never sees a value change in its last digit."""

        def insert(database: sqlite3.Connection) -> None:
            digests, entries = _digests(keys), {}
            for digest, value, found in zip(digests, values, _find(database, digests), strict=True):
                if found is None and digest not in entries:
                    entries[digest] = digest, value, xxhash.xxh3_64_digest(value)
            database.executemany("INSERT OR REPLACE INTO entries VALUES (?, ?, ?)", entries.values())

        self._transact(insert)

    def _transact(self, action: Callable[[sqlite3.Connection], T], may_rebuild: bool = True) -> T:
        try:
            with closing(sqlite3.connect(self.path, timeout=600)) as database, database:
                database.execute("CREATE TABLE IF NOT EXISTS entries (key BLOB PRIMARY KEY, value BLOB, checksum BLOB)")
                return action(database)
        except sqlite3.DatabaseError as error:
            if not may_rebuild or isinstance(error, sqlite3.OperationalError):
                raise OSError(f"Cannot use {self.path}: {error}. Set TRL_EXT_CACHE to move the cache.") from error
            logger.warning(f"{self.path} is damaged, and will be computed again.")
            self.path.unlink(missing_ok=True)
            return self._transact(action, may_rebuild=False)


def _digests(keys: list[bytes]) -> list[bytes]:
    return [xxhash.xxh3_128_digest(key) for key in keys]


def _find(database: sqlite3.Connection, digests: list[bytes]) -> list[bytes | None]:
    intact = {}
    for start in range(0, len(digests), KEYS_IN_A_QUERY):
        chunk = digests[start : start + KEYS_IN_A_QUERY]
        query = f"SELECT key, value, checksum FROM entries WHERE key IN ({', '.join('?' for _ in chunk)})"
        for key, value, checksum in database.execute(query, chunk):
            if xxhash.xxh3_64_digest(value) == checksum:
                intact[key] = value
    return [intact.get(digest) for digest in digests]
