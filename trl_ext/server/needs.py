"""What must stay in the workspace, and for whom."""

from contextlib import chdir, suppress
from pathlib import Path

from trl_ext.errors import InputError
from trl_ext.runs.origin import folders_needed
from trl_ext.server.store import UNFINISHED, JobRecord

ADAPTERS = ("jobs/*/output/**/adapter_config.json", "inputs/**/adapter_config.json")


def why_needed(path: str, jobs: list[JobRecord], root: Path) -> str | None:
    """Why an upload or a job's folder cannot be deleted, if it cannot."""
    if readers := readers_of(path, jobs):
        purpose = "to run" if readers[0].status in UNFINISHED else "to go on. Delete that job first"
        return f"The job {readers[0].id} needs it {purpose}."
    if path.startswith("jobs/") and (adapter := _adapter_on(root / path, root)):
        return f"The adapter in {adapter} runs on it. Delete that first."
    for job in jobs:
        if Path(job.config.get("model_name_or_path", "")).is_relative_to(path):
            return f"The job {job.id} began with it, and is evaluated against it. Delete that job first."
    return None


def readers_of(path: str, jobs: list[JobRecord]) -> list[JobRecord]:
    """The jobs that may yet run, and would read `path` or something in it."""
    by_id = {job.id: job for job in jobs}
    return [job for job in jobs if any(Path(name).is_relative_to(path) for name in _still_to_read(job, by_id))]


def _still_to_read(job: JobRecord, jobs: dict[str, JobRecord]) -> list[str]:
    if job.dataarc and job.dataarc.get("phase") == "generation":  # it runs again when it is refined
        return job.inputs + job.dataarc["refinement"]["inputs"]
    if job.status == "completed":
        return []
    if job.kind == "eval" and not job.data:  # it takes the rows that its model's run held out
        runs = [jobs[name] for name in job.needs if name in jobs and jobs[name].kind == "train"]
        return job.inputs + [path for run in runs for path in run.inputs]
    return job.inputs


def _adapter_on(folder: Path, root: Path) -> Path | None:
    """The folder of a saved adapter, a job's or the operator's, that loads something from `folder`."""
    adapters = [config.parent for pattern in ADAPTERS for config in root.glob(pattern)]
    with chdir(root):  # where jobs run, and so where a base's relative path starts
        for adapter in (adapter for adapter in adapters if not adapter.is_relative_to(folder)):
            with suppress(InputError, OSError, ValueError):  # one that cannot be read cannot be loaded either
                if any(needed.resolve().is_relative_to(folder.resolve()) for needed in folders_needed(adapter)):
                    return adapter.relative_to(root)
    return None
