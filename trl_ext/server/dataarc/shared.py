import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any

from fastapi import HTTPException, UploadFile

from trl_ext.server.service import Service
from trl_ext.server.store import JobRecord, Upload

STATUSES = {"held": "pending", "queued": "running", "cancelling": "running", "stopped": "cancelled"}
LAST_EVENTS = {"completed": "complete", "failed": "error"}


def their_job(service: Service, job_id: str, kind: str) -> tuple[JobRecord, dict[str, Any]]:
    job = service.job(job_id)
    if job.dataarc is None or job.kind != kind:
        raise HTTPException(404, "Job not found")
    return job, job.dataarc


def common_fields(job: JobRecord) -> dict[str, Any]:
    error = {"code": "job_failed", "message": job.error} if job.error else None
    times = {"created_at": job.created, "updated_at": job.updated}
    return {"job_id": job.id, "status": STATUSES.get(job.status, job.status), "error": error} | times


async def cancelled(service: Service, job: JobRecord) -> JobRecord:
    """Cancel a job and wait until it has stopped, as DataArc does before it answers."""
    job = service.cancel(job)
    while job.status == "cancelling":
        await asyncio.sleep(0.1)
        job = service.job(job.id)
    return job


@asynccontextmanager
async def uploading(service: Service) -> AsyncIterator[Callable[[UploadFile], Awaitable[str]]]:
    """Yield a function that stores an upload and returns its path. If the block fails, the uploads are deleted."""
    kept: list[Upload] = []

    async def keep(file: UploadFile) -> str:
        upload = await service.upload(file)
        kept.append(upload)
        return upload.path

    try:
        yield keep
    except Exception:
        for upload in kept:
            await service.delete(upload)
        raise
