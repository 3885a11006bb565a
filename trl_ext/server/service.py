"""What can be done with jobs and uploads, whichever routes ask for it."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from fastapi import Depends, HTTPException, Request, UploadFile
from fastapi.concurrency import run_in_threadpool

from trl_ext.server.catalog import ENDINGS
from trl_ext.server.config import ServerConfig
from trl_ext.server.helper import Helper
from trl_ext.server.names import Names
from trl_ext.server.needs import readers_of, why_needed
from trl_ext.server.outcomes import ending_of, has_output
from trl_ext.server.products import check_use, models_of
from trl_ext.server.refusals import Refusal
from trl_ext.server.scheduler import Scheduler
from trl_ext.server.store import ACTIVE, RESUMABLE, UNFINISHED, JobRecord, JobStore, Upload, new_id

EXTENSIONS = tuple(dict.fromkeys(ending for endings in ENDINGS.values() for ending in endings))
MAX_NESTING = 16


class Service:
    def __init__(self, config: ServerConfig, root: Path) -> None:
        self.config, self.root, self.store = config, root, JobStore(root / "jobs.sqlite")
        self.store.upgrade(lambda job: ending_of(job, root))
        self.scheduler = Scheduler(config, root, self.store)
        self.checker = Helper(root, idle=1800, timeout=900)
        self.chat_helper = Helper(root, idle=120, timeout=900)  # holds a model, so it is released sooner
        self.is_closing: Callable[[], bool] = lambda: False
        self.forms: dict[tuple[str, str], Any] = {}
        for name in ("uploads", "inputs", "jobs"):
            (root / name).mkdir(exist_ok=True)

    def job(self, job_id: str) -> JobRecord:
        if (job := self.store.job(job_id)) is None:
            raise HTTPException(404, "Job not found")
        return job

    def names(self) -> Names:
        return Names(self.store.all_jobs(), self.store.uploads(), self.root)

    async def admitted(self, job: JobRecord, config: dict[str, Any]) -> dict[str, Any]:
        """Check a config for this job, and return the job's fields that follow from it."""
        for name, value in config.items():
            if _is_deeper(value, MAX_NESTING):
                raise Refusal(400, "invalid_config", f"`{name}` is nested too deeply.")
        request: dict[str, Any] = {"kind": job.kind, "method": job.method, "config": config, "output": job.output}
        request |= {"title": job.name, "file_names": {upload.path: upload.name for upload in self.store.uploads()}}
        fields = await self.checker.call("admit", **request, endpoints=self.config.endpoints or {})
        models = fields.pop("models")
        for path in fields["inputs"]:
            if path.startswith("jobs/"):
                other = self.store.job(path.split("/")[1])
                if not other or (has_output(other, self.root) and not os.path.exists(self.root / path)):  # noqa: PTH110 (`Path` raises for a long name)
                    raise Refusal(400, "invalid_config", f"There is no {path}.")
                check_use(other, path, path in models, self.root)
            elif not (self.root / path).exists():  # it was deleted during the check
                raise Refusal(400, "invalid_config", f"There is no {path}.")
        return fields

    def cancel(self, job: JobRecord) -> JobRecord:
        if job.status not in UNFINISHED:
            raise Refusal(400, "cannot_cancel", f"The job is {job.status} already.")
        return self.store.save(job, status="cancelling" if job.status in ACTIVE else "cancelled")

    async def resume(self, job: JobRecord, changes: dict[str, Any]) -> JobRecord:
        self._check_resumable(job, changes)
        fields = await self.admitted(job, job.config | changes) if changes else {}
        job = self.job(job.id)  # another request may have changed the job during the check
        self._check_resumable(job, changes)
        return self.store.save(job, status="queued", error=None, warnings=[], **fields)

    def _check_resumable(self, job: JobRecord, changes: dict[str, Any]) -> None:
        if job.status not in RESUMABLE:
            raise Refusal(400, "invalid_state", f"The job is {job.status}, so there is nothing to resume.")
        if changes and job.kind != "synth":
            raise Refusal(400, "invalid_config", "Only a synthesis has a `token_budget`.")
        for model in models_of(job, self.root):
            # Training on deletes the older checkpoints.
            if "/checkpoint-" in model.path and (reason := why_needed(model.path, self.store.all_jobs(), self.root)):
                raise Refusal(409, "in_use", f"Resuming would delete {Path(model.path).name}. {reason}")
        if job.status != "stopped":
            return
        spent = job.config["token_budget"]
        if (budget := changes.get("token_budget", spent)) is not None and budget <= spent:
            raise Refusal(400, "invalid_config", f"Its {spent:,} tokens are spent. Give a larger `token_budget`.")
        for other in readers_of(job.output, self.store.all_jobs()):
            if other.status in ACTIVE or any((self.root / other.output).glob("**/checkpoint-*")):
                message = f"The job {other.id} has begun on these rows, which would change. Finish or delete it first."
                raise Refusal(409, "in_use", message)

    async def delete(self, item: JobRecord | Upload) -> None:
        path = f"jobs/{item.id}" if isinstance(item, JobRecord) else item.path
        if isinstance(item, JobRecord) and item.status in ACTIVE:
            raise Refusal(409, "in_use", "The job is running. Cancel it first.")
        if reason := why_needed(path, self.store.all_jobs(), self.root):
            raise Refusal(409, "in_use", reason)
        self.store.delete(item)
        if isinstance(item, JobRecord):
            await run_in_threadpool(shutil.rmtree, self.root / path, ignore_errors=True)
        else:
            (self.root / path).unlink(missing_ok=True)

    async def upload(self, file: UploadFile) -> Upload:
        """Store a file under a new name. The name that the user gave is only displayed, never used as a path."""
        name, upload_id = (file.filename or "")[-200:], new_id()
        extension = next(filter(name.lower().endswith, EXTENSIONS), None)
        if not extension:
            raise Refusal(400, "invalid_file", f"A file's name must end in one of {', '.join(EXTENSIONS)}.")
        path = self.root / "uploads" / f"{upload_id}{extension}"
        try:
            with path.open("wb") as copy:
                await run_in_threadpool(shutil.copyfileobj, file.file, copy)
        except OSError as error:
            path.unlink(missing_ok=True)
            raise Refusal(507, "cannot_write", f"The upload could not be saved: {error.strerror}.") from None
        upload = Upload(upload_id, name, f"uploads/{path.name}", path.stat().st_size)
        self.store.add_upload(upload)
        return upload

    async def push(self, job: JobRecord, repo_id: str, private: bool, token: str | None, message: str | None) -> str:
        """The token goes to the helper through a pipe, and is kept nowhere."""
        if not has_output(job, self.root) or job.kind not in ("train", "export", "synth"):
            raise Refusal(400, "job_not_completed", "Only a completed training, export or synthesis can be pushed.")
        helper, target = Helper(self.root, 0, None), {"repo_id": repo_id, "private": private, "message": message}
        names = self.names().for_card(job)
        return await helper.call("push", kind=job.kind, output=job.output, names=names, token=token, **target)


def _is_deeper(value: Any, depth: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return any(depth == 0 or _is_deeper(item, depth - 1) for item in items)


async def _service(request: Request) -> Service:
    return request.app.state.service


TheService = Annotated[Service, Depends(_service)]


async def _job(job_id: str, service: TheService) -> JobRecord:
    return service.job(job_id)


TheJob = Annotated[JobRecord, Depends(_job)]
