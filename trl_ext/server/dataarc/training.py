from collections.abc import AsyncIterator
from typing import Annotated, Any

from fastapi import APIRouter, Form, Response, UploadFile
from pydantic import BaseModel, Field

from trl_ext.server.dataarc.configs import FOR_METHOD, DataArcConfig, training_config
from trl_ext.server.dataarc.shared import LAST_EVENTS, cancelled, common_fields, their_job, uploading
from trl_ext.server.events import frame
from trl_ext.server.refusals import Refusal
from trl_ext.server.routes.jobs import follow
from trl_ext.server.schemas import REPOSITORY, SENDS_EVENTS, AsciiResponse, EventStream
from trl_ext.server.service import TheService
from trl_ext.server.store import UNFINISHED, JobRecord, new_id

OR_JSON: dict[str, Any] = {"responses": {"200": {"content": {"application/json": {}}}}}

router = APIRouter(prefix="/train", tags=["DataArc"])


class HubUpload(BaseModel):
    hf_token: str = Field(min_length=1)
    repo_id: str = Field(pattern=REPOSITORY)
    private: bool = False
    commit_message: str | None = None


@router.post("")
async def create_training(
    config: Annotated[str, Form()], train_file: UploadFile, service: TheService, val_file: UploadFile | None = None
) -> dict[str, Any]:
    theirs = DataArcConfig(config)
    if (method := theirs.text("method")) not in FOR_METHOD:
        raise Refusal(400, "invalid_method" if method else "missing_method", "`method` must be sft or grpo.")
    job = JobRecord(new_id(), "train", method, theirs.text("trainer.experiment_name")[:200], status="held", dataarc={})
    ours = training_config(theirs, method)
    async with uploading(service) as keep:
        ours["dataset_name"] = await keep(train_file)
        if val_file:
            ours["eval_dataset_name"] = await keep(val_file)
        service.store.save(job, **await service.admitted(job, ours))
    return {"job_id": job.id, "ignored": theirs.ignored()}


@router.post("/{job_id}/start", **SENDS_EVENTS, openapi_extra=OR_JSON)
async def start_training(job_id: str, service: TheService) -> Response:
    job, _ = their_job(service, job_id, "train")
    if job.status == "completed":
        return AsciiResponse({"job_id": job.id, "status": job.status, "message": "The job has completed."})
    if job.status not in UNFINISHED:
        raise Refusal(400, "job_finished", f"The job is {job.status}.")
    if job.status == "held":
        service.store.save(job, status="queued")

    async def frames() -> AsyncIterator[str]:
        async for update, events in follow(service, job, 0):
            if update and update.status not in UNFINISHED:
                own = {"method": update.method, "config": update.config, "output_dir": update.output, "wandb_url": None}
                yield frame(LAST_EVENTS.get(update.status, update.status), common_fields(update) | own)
            else:
                logs = [frame("log", event["data"]) for _, event in events if event["event"] == "log"]
                yield "".join(logs) or ": alive\n\n"

    return EventStream(frames())


@router.post("/{job_id}/cancel")
async def cancel_training(job_id: str, service: TheService) -> dict[str, str]:
    job = await cancelled(service, their_job(service, job_id, "train")[0])
    return {"job_id": job.id, "status": job.status}


@router.post("/{job_id}/upload")
async def upload_model(job_id: str, request: HubUpload, service: TheService) -> dict[str, str]:
    job, _ = their_job(service, job_id, "train")
    url = await service.push(job, request.repo_id, request.private, request.hf_token, request.commit_message)
    return {"job_id": job.id, "repo_id": request.repo_id, "repo_url": url}
