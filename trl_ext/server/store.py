"""Jobs and uploads, in SQLite. Only the event loop's thread uses it."""

import json
import secrets
import sqlite3
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from trl_ext.errors import InputError
from trl_ext.runs.record import now

SCHEMA_VERSION = 2
SCHEMA = f"""
BEGIN;
CREATE TABLE jobs (id TEXT PRIMARY KEY, status TEXT NOT NULL, record TEXT NOT NULL);
CREATE INDEX jobs_by_status ON jobs (status);
CREATE TABLE uploads (id TEXT PRIMARY KEY, record TEXT NOT NULL);
PRAGMA user_version = {SCHEMA_VERSION};
COMMIT;
"""

Kind = Literal["train", "synth", "compare", "eval", "export"]
Status = Literal["held", "queued", "running", "cancelling", "completed", "stopped", "failed", "cancelled"]
ACTIVE: tuple[Status, ...] = ("running", "cancelling")
UNFINISHED: tuple[Status, ...] = ("held", "queued", *ACTIVE)
RESUMABLE: tuple[Status, ...] = ("held", "stopped", "failed", "cancelled")


def new_id() -> str:
    return secrets.token_hex(6)


@dataclass
class JobRecord:
    id: str
    kind: Kind
    method: str | None
    name: str
    config: dict[str, Any] = field(default_factory=dict)
    arguments: list[str] = field(default_factory=list)  # of `trl-ext`, run in the workspace
    inputs: list[str] = field(default_factory=list)  # the paths in the workspace that it reads
    status: Status = "queued"
    error: str | None = None
    warnings: list[str] = field(default_factory=list)
    created: str = field(default_factory=now)
    updated: str = field(default_factory=now)
    dataarc: dict[str, Any] | None = None  # for a job that came through DataArc's routes

    @property
    def output(self) -> str:
        return f"jobs/{self.id}/output"

    @property
    def title(self) -> str:
        return self.name or f"{self.method or self.kind} {self.id[:6]}"

    @property
    def model(self) -> str | None:
        """The model that it trains, measures, exports or asks."""
        return next(filter(None, map(self.config.get, ("model_name_or_path", "model", "teacher"))), None)

    @property
    def data(self) -> list[str]:
        sources = map(self.config.get, ("dataset_name", "documents", "images", "hub_datasets"))
        given: str | list[str] = next(filter(None, sources), [])
        return given if isinstance(given, list) else [given]

    @property
    def needs(self) -> list[str]:
        return [path.split("/")[1] for path in self.inputs if path.startswith("jobs/")]


@dataclass
class Upload:
    id: str
    name: str
    path: str
    size: int
    created: str = field(default_factory=now)


class JobStore:
    def __init__(self, path: Path) -> None:
        try:
            self._database = sqlite3.connect(path, isolation_level=None)
            (version,) = self._database.execute("PRAGMA user_version").fetchone()
            if version > SCHEMA_VERSION:
                raise InputError(f"{path} was written by a newer trl-ext. Upgrade to use it.")
            self._database.execute("PRAGMA journal_mode = WAL")
            if not version:
                self._database.executescript(SCHEMA)
        except sqlite3.Error as error:
            raise InputError(f"Cannot use {path}: {error}. Restore it, or choose another `workspace`.") from None

    def upgrade(self, changes: Callable[[JobRecord], dict[str, Any]]) -> None:
        """Migrate a database of version 1, applying `changes` to each completed job.

        That version has no `warnings`, and calls a synthesis `completed` that ran out of tokens.
        """
        if self._database.execute("PRAGMA user_version").fetchone()[0] == 1:
            with self._database:
                self._database.execute("BEGIN")
                for job in self.with_status("completed"):
                    self.save(job, updated=job.updated, **changes(job))
                self._database.execute(f"PRAGMA user_version = {SCHEMA_VERSION}")

    def save(self, job: JobRecord, **changes: Any) -> JobRecord:
        vars(job).update({"updated": now()} | changes)
        query = "INSERT INTO jobs VALUES (?1, ?2, ?3) ON CONFLICT (id) DO UPDATE SET status = ?2, record = ?3"
        self._database.execute(query, (job.id, job.status, json.dumps(vars(job))))
        return job

    def job(self, job_id: str) -> JobRecord | None:
        return next(iter(self._jobs("WHERE id = ?", job_id)), None)

    def all_jobs(self) -> list[JobRecord]:
        return self._jobs("ORDER BY rowid")

    def with_status(self, *statuses: Status) -> list[JobRecord]:
        """The oldest first."""
        return self._jobs("WHERE status IN (SELECT value FROM json_each(?)) ORDER BY rowid", json.dumps(statuses))

    def newest(self, status: Status | None, kind: Kind | None, limit: int, offset: int) -> tuple[list[JobRecord], int]:
        """A page of the jobs, and their number in all. A `limit` of -1 is none."""
        matching = "WHERE (?1 IS NULL OR status = ?1) AND (?2 IS NULL OR json_extract(record, '$.kind') = ?2)"
        (total,) = self._database.execute(f"SELECT count(*) FROM jobs {matching}", [status, kind]).fetchone()
        return self._jobs(f"{matching} ORDER BY rowid DESC LIMIT ?3 OFFSET ?4", status, kind, limit, offset), total

    def delete(self, item: JobRecord | Upload) -> None:
        table = "jobs" if isinstance(item, JobRecord) else "uploads"
        self._database.execute(f"DELETE FROM {table} WHERE id = ?", [item.id])

    def add_upload(self, upload: Upload) -> None:
        self._database.execute("INSERT INTO uploads VALUES (?, ?)", (upload.id, json.dumps(vars(upload))))

    def uploads(self) -> list[Upload]:
        records = self._database.execute("SELECT record FROM uploads ORDER BY rowid DESC")
        return [Upload(**json.loads(record)) for (record,) in records]

    def _jobs(self, clauses: str, *values: Any) -> list[JobRecord]:
        records = self._database.execute(f"SELECT record FROM jobs {clauses}", values)
        return [JobRecord(**json.loads(record)) for (record,) in records]
