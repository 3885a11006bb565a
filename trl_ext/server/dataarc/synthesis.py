"""DataArc's synthesis routes. Generation and refinement are two runs in one folder, which share their saved calls."""

import json
import shutil
from collections.abc import AsyncIterator, Iterator
from itertools import chain
from typing import Annotated, Any

from fastapi import APIRouter, Form, HTTPException, UploadFile
from fastapi.concurrency import run_in_threadpool

from trl_ext.runs.files import read_lines
from trl_ext.server.dataarc.configs import DataArcConfig, synthesis_configs
from trl_ext.server.dataarc.shared import LAST_EVENTS, cancelled, common_fields, their_job, uploading
from trl_ext.server.events import frame
from trl_ext.server.refusals import Refusal
from trl_ext.server.routes.jobs import follow
from trl_ext.server.routes.results import Download
from trl_ext.server.runner import read_exit
from trl_ext.server.schemas import SENDS_EVENTS, EventStream
from trl_ext.server.service import Service, TheService
from trl_ext.server.store import UNFINISHED, JobRecord, new_id
from trl_ext.server.watching import read_progress

LEVELS = ("solved", "learnable", "unsolved")

router = APIRouter(prefix="/sdg", tags=["DataArc"])


@router.post("")
async def create_synthesis(
    config: Annotated[str, Form()],
    service: TheService,
    documents: list[UploadFile] | None = None,
    images: list[UploadFile] | None = None,
    demo_examples: UploadFile | None = None,
) -> dict[str, Any]:
    theirs = DataArcConfig(config)
    job = JobRecord(new_id(), "synth", None, theirs.text("task.name", "unnamed")[:200], status="held")
    given = {"documents": documents or [], "images": images or [], "examples": [demo_examples] if demo_examples else []}
    async with uploading(service) as keep:
        files = {name: [await keep(file) for file in uploads] for name, uploads in given.items()}
        task_type, first, whole = synthesis_configs(theirs, files, list(service.config.endpoints or ()))
        dataarc = {"task_type": task_type, "phase": "generation", "refinement": await service.admitted(job, whole)}
        service.store.save(job, dataarc=dataarc, **await service.admitted(job, first))
    return {"job_id": job.id, "ignored": theirs.ignored()}


@router.post("/{job_id}/generate", **SENDS_EVENTS)
async def generate(job_id: str, service: TheService) -> EventStream:
    job, _ = _in_state(service, job_id, "pending")
    return EventStream(_frames(service, service.store.save(job, status="queued")))


@router.post("/{job_id}/refine", **SENDS_EVENTS)
async def refine(job_id: str, service: TheService) -> EventStream:
    job, dataarc = _in_state(service, job_id, "generation_complete")
    dataarc |= {"phase": "refinement", "raw_rows": _view(service, job)["output"]["counts"]["raw"]}
    await run_in_threadpool(
        shutil.copy, service.root / job.output / "rows.jsonl", service.root / job.output / "raw.jsonl"
    )
    _in_state(service, job_id, "generation_complete")  # a second request may have come meanwhile
    return EventStream(_frames(service, service.store.save(job, status="queued", **dataarc["refinement"])))


@router.post("/{job_id}/cancel")
async def cancel_synthesis(job_id: str, service: TheService) -> dict[str, Any]:
    job, _ = their_job(service, job_id, "synth")
    return _view(service, await cancelled(service, job) if job.status in UNFINISHED else job)


@router.get("/{job_id}/download/{file_type}", response_class=Download)
async def download_rows(job_id: str, file_type: str, service: TheService) -> Download:
    job, dataarc = their_job(service, job_id, "synth")
    if file_type not in ("raw", *LEVELS):
        raise Refusal(400, "invalid_file_type", f"The types are raw, {', '.join(LEVELS)}.")
    name = "raw.jsonl" if file_type == "raw" and dataarc["phase"] == "refinement" else "rows.jsonl"

    def lines() -> Iterator[str]:
        for row in read_lines(service.root / job.output / name):
            if file_type in ("raw", row.get("difficulty")):
                theirs = {"input": row["question"], "output": row["answer"], "image": row.get("image")}
                theirs["score"] = row.get("solve_rate")
                yield json.dumps({key: value for key, value in theirs.items() if value is not None}) + "\n"

    rest = lines()
    first = await run_in_threadpool(next, rest, None)
    if first is None:
        raise HTTPException(404, f"There are no {file_type} rows")
    return Download(chain([first], rest), f"{job.id}_{file_type}.jsonl")


def _in_state(service: Service, job_id: str, wanted: str) -> tuple[JobRecord, dict[str, Any]]:
    job, dataarc = their_job(service, job_id, "synth")
    if (status := _view(service, job)["status"]) != wanted:
        raise Refusal(400, "invalid_state", f"The job must be {wanted}, and is {status}.")
    return job, dataarc


async def _frames(service: Service, job: JobRecord) -> AsyncIterator[str]:
    async for update, _ in follow(service, job, 0):
        job = update or job
        view = _view(service, job)
        event = "progress" if job.status in UNFINISHED else LAST_EVENTS.get(view["status"], view["status"])
        yield frame(event, view)


def _view(service: Service, job: JobRecord) -> dict[str, Any]:
    """The job in the shape that DataArc's clients expect."""
    view, dataarc, folder = common_fields(job), job.dataarc or {}, service.scheduler.folder(job)
    phase, progress = dataarc["phase"], read_progress(folder) or {}
    result = read_exit(folder).get("result", {}) if job.status == "completed" else {}
    counts = {"raw": dataarc.get("raw_rows", result.get("kept"))}
    counts |= {level: result["levels"].get(level, 0) if result and phase == "refinement" else None for level in LEVELS}
    links = {level: f"/api/sdg/{job.id}/download/{level}" if count else None for level, count in counts.items()}
    step = {
        "id": phase,
        "name": phase.capitalize(),
        "status": "running" if job.status in UNFINISHED else "completed",
        "progress": {"completed": progress.get("done", 0), "total": progress.get("total", 0), "unit": "samples"},
        "usage": {
            "tokens": progress.get("tokens", 0),
            "time": progress.get("seconds", 0),
            "estimated_remaining_tokens": None,
            "estimated_remaining_time": progress.get("seconds_left"),
        },
    } | dict.fromkeys(("message", "batch", "current_item", "result"))
    phase_fields = {"id": phase, "name": step["name"], "current_step_index": 1, "total_steps": 1}
    return view | {
        "task_type": dataarc["task_type"],
        "task_name": job.name,
        "status": "generation_complete" if (job.status, phase) == ("completed", "generation") else view["status"],
        "phase": phase_fields | {"status": "failed" if job.status == "cancelled" else view["status"]},
        "step": step,
        "output": {"raw_dataset": links.pop("raw"), **links, "counts": counts},
    }
