"""Every call's reply, saved as it returns. A rerun does all its work again, and finds the replies here."""

import json
import sqlite3
import threading
from pathlib import Path
from typing import Any

from trl_ext.errors import InputError
from trl_ext.generation.chat import Reply

FORMAT_VERSION = 1


class Journal:
    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, threading.Lock()
        self._database = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
        if self._execute("PRAGMA user_version")[0] > FORMAT_VERSION:
            raise InputError(f"{path} was written by a newer trl-ext. Upgrade to go on with it.")
        if self._execute("SELECT 1 FROM sqlite_master WHERE tbl_name NOT IN ('calls', 'models')"):
            raise InputError(f"{path} was not written by trl-ext. Choose another `output_dir`.")
        self._execute("PRAGMA journal_mode = WAL")
        self._execute("PRAGMA synchronous = NORMAL")  # a kill loses nothing, and a power cut the last seconds
        self._execute("CREATE TABLE IF NOT EXISTS calls (key BLOB PRIMARY KEY, reply TEXT, tokens INTEGER)")
        self._execute("CREATE TABLE IF NOT EXISTS models (identity TEXT PRIMARY KEY, digest TEXT)")
        self._execute(f"PRAGMA user_version = {FORMAT_VERSION}")
        self.tokens: int = self._execute("SELECT coalesce(sum(tokens), 0) FROM calls")[0]

    def identity_of(self, identity: Any, digest: str | None) -> Any:
        """The identity that a local model's calls are saved under.

        The first version of its files keeps the plain identity. Any later version has its digest added.
        """
        if digest is None:
            return identity
        self._execute("INSERT OR IGNORE INTO models VALUES (?, ?)", json.dumps(identity), digest)
        (first,) = self._execute("SELECT digest FROM models WHERE identity = ?", json.dumps(identity))
        return identity if digest == first else [identity, digest]

    def get(self, key: bytes) -> Reply | None:
        found = self._execute("SELECT reply FROM calls WHERE key = ?", key)
        return Reply(**json.loads(found[0])) if found else None

    def put(self, key: bytes, reply: Reply) -> None:
        tokens = reply.input_tokens + reply.output_tokens
        self._execute("INSERT OR IGNORE INTO calls VALUES (?, ?, ?)", key, json.dumps(vars(reply)), tokens)
        with self._lock:
            self.tokens += tokens

    def close(self) -> None:
        with self._lock:
            self._database.close()

    def _execute(self, query: str, *values: Any) -> Any:
        try:
            with self._lock:
                return self._database.execute(query, values).fetchone()
        except sqlite3.Error as error:
            raise OSError(f"Cannot use {self._path}: {error}.") from error
