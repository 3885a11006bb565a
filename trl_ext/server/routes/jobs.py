import asyncio
import shlex
import time
from collections.abc import AsyncIterator
from typing import Annotated, Any

from fastapi import APIRouter, Header, Query

from trl_ext.evaluation.ranking import verdict
from trl_ext.methods import METHODS
from trl_ext.server.events import EVENTS, frame, lines_after
from trl_ext.server.noting import read_warnings
from trl_ext.server.outcomes import warnings_of
from trl_ext.server.products import models_of
from trl_ext.server.runner import read_exit
from trl_ext.server.schemas import SENDS_EVENTS, EventStream, JobDetail, JobList, JobSummary, NewJob, Resumption
from trl_ext.server.service import Service, TheJob, TheService
from trl_ext.server.store import ACTIVE, UNFINISHED, JobRecord, Kind, Status, new_id
from trl_ext.server.watching import read_progress

POLL_INTERVAL, KEEP_ALIVE = 0.25, 15  # seconds

router = APIRouter(tags=["jobs"])


@router.get("/server")
async def describe_server(service: TheService) -> dict[str, Any]:
    """The training methods, and the endpoints that jobs may name."""
    return {
        "methods": {name: method.data for name, method in METHODS.items()},
        "endpoints": list(service.config.endpoints or ()),
    }


@router.get("/forms/{kind}")
async def list_options(
    kind: Kind,
    service: TheService,
    method: Annotated[str, Query(max_length=1000, description="For `compare`, any number with commas.")] = "dpo",
) -> list[dict[str, Any]]:
    """The options of a kind of job, with those that matter most first."""
    if (kind, method) not in service.forms:
        service.forms[kind, method] = await service.checker.call("form", kind=kind, method=method)
    return service.forms[kind, method]


@router.post("/jobs", status_code=201)
async def create_job(request: NewJob, service: TheService) -> JobDetail:
    """Check the config and the data, and queue it. A job that names another's output waits for it."""
    job = JobRecord(new_id(), request.kind, request.method, request.name)
    return _detail(service.store.save(job, **await service.admitted(job, request.config)), service)


@router.get("/jobs")
async def list_jobs(
    service: TheService,
    status: Status | None = None,
    kind: Kind | None = None,
    search: Annotated[str, Query(max_length=200, description="Words of its name, method, model or data.")] = "",
    limit: Annotated[int, Query(ge=1, le=1000)] = 50,
    offset: Annotated[int, Query(ge=0, le=10**9)] = 0,
) -> JobList:
    """The newest first."""
    if search.strip():
        names, (jobs, _) = service.names(), service.store.newest(status, kind, -1, 0)
        found = [job for job in jobs if all(word in names.words_of(job) for word in search.casefold().split())]
        jobs, total = found[offset : offset + limit], len(found)
    else:
        jobs, total = service.store.newest(status, kind, limit, offset)
    progress = {job.id: read_progress(service.scheduler.folder(job)) for job in jobs if job.status in ACTIVE}
    summaries = [JobSummary(**_fields(job, service), progress=progress.get(job.id)) for job in jobs]
    return JobList(jobs=summaries, total=total)


@router.get("/jobs/{job_id}")
async def read_job(job: TheJob, service: TheService) -> JobDetail:
    return _detail(job, service)


@router.post("/jobs/{job_id}/cancel")
async def cancel_job(job: TheJob, service: TheService) -> JobDetail:
    """A running job saves first. It is `cancelling` until all its processes have ended."""
    return _detail(service.cancel(job), service)


@router.post("/jobs/{job_id}/resume")
async def resume_job(job: TheJob, service: TheService, request: Resumption | None = None) -> JobDetail:
    """Go on from what it has saved. A synthesis that is `stopped` needs a larger `token_budget`."""
    return _detail(await service.resume(job, request.model_dump(exclude_unset=True) if request else {}), service)


@router.delete("/jobs/{job_id}", status_code=204)
async def delete_job(job: TheJob, service: TheService) -> None:
    """With all its files."""
    await service.delete(job)


@router.get("/jobs/{job_id}/events", **SENDS_EVENTS)
async def stream_events(
    job: TheJob,
    service: TheService,
    last_event_id: Annotated[int, Header(ge=0, le=2**60)] = 0,
    after: Annotated[int, Query(ge=0, le=2**60, description="For a client that cannot set the header.")] = 0,
    wait: Annotated[bool, Query(description="If false, it ends after the events so far.")] = True,
) -> EventStream:
    """`log`, `metrics` and `progress` from the start or from `Last-Event-ID`, and `status`. It ends with the job."""

    async def frames() -> AsyncIterator[str]:
        status = None
        async for update, events in follow(service, job, last_event_id or after):
            text = "".join(frame(event["event"], event["data"], offset) for offset, event in events)
            if update and update.status != status:
                status = update.status
                text += frame("status", {"status": status, "error": update.error})
            yield text or ": alive\n\n"
            if update and not wait:
                return

    return EventStream(frames())


async def follow(
    service: Service, job: JobRecord, offset: int
) -> AsyncIterator[tuple[JobRecord | None, list[tuple[int, Any]]]]:
    """Yield `(None, events)` for new events after `offset`, and `(job, [])` when the job's status changes.

    The job is also yielded after `KEEP_ALIVE` seconds of silence. This ends when the job or the server does.
    """
    path, status, last_yield = service.scheduler.folder(job) / EVENTS, None, time.monotonic()
    while update := service.store.job(job.id):
        # The events are read after the status, so that none of a finished job's can be missed.
        while events := lines_after(path, offset):
            offset, last_yield = events[-1][0], time.monotonic()
            yield None, events
            await asyncio.sleep(0)
        if update.status != status or time.monotonic() - last_yield > KEEP_ALIVE:
            status, last_yield = update.status, time.monotonic()
            yield update, []
        if status not in UNFINISHED or service.is_closing():
            return
        await asyncio.sleep(POLL_INTERVAL)


def _fields(job: JobRecord, service: Service) -> dict[str, Any]:
    warnings = warnings_of(job, service.root) if job.status in ACTIVE else job.warnings
    return (
        vars(job) | {name: getattr(job, name) for name in ("output", "title", "model", "data")} | {"warnings": warnings}
    )


def _detail(job: JobRecord, service: Service) -> JobDetail:
    folder, fields = service.scheduler.folder(job), _fields(job, service)
    result = read_exit(folder).get("result")
    if result and "ranking" in result:
        result.setdefault("verdict", verdict(result))  # the first release did not store it
    return JobDetail(
        **fields,
        models=models_of(job, service.root),
        logged_warnings=[text for text in read_warnings(folder) if text not in fields["warnings"]],
        needs=job.needs,
        command=shlex.join(["trl-ext", *job.arguments]),
        progress=read_progress(folder),
        result=result,
    )
