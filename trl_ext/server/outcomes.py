"""What the user must know about a job besides its status, from the records that its command wrote."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from trl_ext.errors import InputError
from trl_ext.evaluation.diagnosis import diagnose
from trl_ext.runs.record import read_run
from trl_ext.server.runner import read_exit
from trl_ext.server.store import JobRecord


def result_of(job: JobRecord, root: Path) -> dict[str, Any]:
    try:
        return read_exit(root / "jobs" / job.id).get("result") or {}
    except InputError:
        return {}


def ran_out_of_tokens(job: JobRecord, root: Path) -> bool:
    return job.kind == "synth" and result_of(job, root).get("status") == "stopped"


def ending_of(job: JobRecord, root: Path) -> dict[str, Any]:
    """The fields of a job whose command has run to its end."""
    return {"status": "stopped" if ran_out_of_tokens(job, root) else "completed", "warnings": warnings_of(job, root)}


def has_output(job: JobRecord, root: Path) -> bool:
    """Whether the job has made output that another job can use."""
    return job.status == "completed" or (job.status == "stopped" and bool(result_of(job, root).get("kept")))


def warnings_of(job: JobRecord, root: Path) -> list[str]:
    """The warnings that the job already has, and those in the records that its command wrote."""
    found, result = list(job.warnings), result_of(job, root)
    if job.kind == "train":
        with suppress(InputError):  # a damaged record must not hold up the queue
            run = read_run(root / job.output)
            found += diagnose(run, [], {}) if run.get("status") == "completed" else run.get("warnings", [])
    elif ran_out_of_tokens(job, root):
        found.append(f"The token budget ran out, with {result['kept']:,} of {result['rows']:,} rows made.")
    elif job.kind != "synth":
        found += result.get("warnings", [])
    return list(dict.fromkeys(found))
