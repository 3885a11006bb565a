"""What must stay in the workspace, and for whom."""

import json
from collections.abc import Iterator
from pathlib import Path

from trl_ext.server.store import Job


def can_run(job: Job) -> bool:
    """Now, or once it is resumed. DataArc's synthesis runs again when it is refined."""
    return job.status != "completed" or (job.dataarc or {}).get("phase") == "generation"


def readers_of(path: str, jobs: list[Job]) -> Iterator[Job]:
    """The jobs that may yet run, and would read `path` or something in it."""
    for job in filter(can_run, jobs):
        later = (job.dataarc or {}).get("refinement", {}).get("inputs", [])
        if any(Path(it).is_relative_to(path) for it in (*job.inputs, *later)):
            yield job


def models_on(path: str, root: Path) -> Iterator[Path]:
    """The saved models, the operator's too, that load something from the folder `path`."""
    folder = root / path
    for adapter in (*root.glob("jobs/*/output/**/adapter_config.json"), *root.glob("inputs/**/adapter_config.json")):
        base = json.loads(adapter.read_bytes()).get("base_model_name_or_path") or ""
        if not adapter.is_relative_to(folder) and (root / base).resolve().is_relative_to(folder):
            yield adapter.parent.relative_to(root)
