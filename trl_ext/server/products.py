"""What a job has made that other jobs can use: models, checkpoints and layouts of data."""

import json
from contextlib import suppress
from pathlib import Path

from trl_ext.errors import InputError
from trl_ext.evaluation.stored import read_comparison
from trl_ext.runs import checkpoints
from trl_ext.server.outcomes import has_output
from trl_ext.server.refusals import Refusal
from trl_ext.server.schemas import SavedModel
from trl_ext.server.store import UNFINISHED, JobRecord

LAYOUTS = {"sft": "questions with answers", "prompts": "prompts for rewards", "preference": "pairs"}


def makes_a_model(job: JobRecord) -> bool:
    """Whether its output, once it is complete, is a folder that transformers loads."""
    return job.kind == "train" or (job.kind == "export" and job.config.get("format") != "gguf")


def models_of(job: JobRecord, root: Path) -> list[SavedModel]:
    """The models of a job that has ended, the best first."""
    if job.status in UNFINISHED:
        return []
    if job.kind == "compare":
        found = _runs(job, root)
    elif job.status == "completed" and makes_a_model(job):
        found = {job.output: ""}
    else:
        whole = [path for path in checkpoints.in_order(root / job.output) if (path / checkpoints.SEAL).exists()]
        found = {f"{job.output}/{path.name}": f"step {checkpoints.step_of(path)}" for path in whole[::-1]}
    return [SavedModel(path=path, label=label, adapter_of=_base(root / path, root)) for path, label in found.items()]


def layouts_of(job: JobRecord, root: Path) -> list[str]:
    """The layouts that a synthesis has written, or is going to."""
    if job.status in UNFINISHED:
        return [name for name in LAYOUTS if name != "preference" or job.config.get("student")]
    return [name for name in LAYOUTS if has_output(job, root) and any((root / job.output / name).glob("*"))]


def has_made(job: JobRecord, paths: list[str], root: Path) -> bool:
    """Whether those of `paths` that are this job's can be read now."""
    own = {path for path in paths if Path(path).is_relative_to(job.output)}
    return has_output(job, root) or own <= {model.path for model in models_of(job, root)}


def check_use(job: JobRecord, path: str, is_model: bool, root: Path) -> None:
    """Refuse a new job that would read this `path` of `job` in vain."""
    part = path.removeprefix(job.output).strip("/")
    if is_model and not (makes_a_model(job) or (job.kind == "compare" and part)):
        fault = "has several models. Choose one of its runs" if job.kind == "compare" else "makes no model to load"
    elif not is_model and not part and job.kind != "synth":
        fault = "makes no data"
    elif job.kind == "synth" and part in LAYOUTS and job.status in UNFINISHED and part not in layouts_of(job, root):
        fault = "makes no pairs, as it has no student"
    elif job.status in ("failed", "cancelled") and not has_made(job, [path], root):
        fault = f"is {job.status}. Resume it first{', or choose a model that it saved' if models_of(job, root) else ''}"
    else:
        return
    raise Refusal(400, "invalid_config", f"The job {job.id} {fault}.")


def _runs(job: JobRecord, root: Path) -> dict[str, str]:
    try:
        comparison = read_comparison(root / job.output)
    except InputError:
        return {}
    places = {entry["label"]: place for place, entry in enumerate(comparison.get("ranking", ()))}
    runs = [run for run in comparison.get("runs", ()) if run["status"] in ("trained", "measured")]
    seed = ", seed {seed}" if len(comparison.get("seeds", ())) > 1 else ""
    return {
        f"{job.output}/{run['folder']}": run["label"] + seed.format(**run)
        for run in sorted(runs, key=lambda run: places.get(run["label"], len(places)))
    }


def _base(folder: Path, root: Path) -> str | None:
    if (folder / "config.json").exists():
        return None
    with suppress(OSError, ValueError):
        base = json.loads((folder / "adapter_config.json").read_bytes()).get("base_model_name_or_path")
        return (base or "its base model").removeprefix(f"{root}/")
    return None
