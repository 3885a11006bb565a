import html
from collections.abc import AsyncIterator
from contextlib import aclosing
from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import APIRouter, HTTPException, Query, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import FileResponse, HTMLResponse, StreamingResponse

from trl_ext.server.cards import CARD, named_card
from trl_ext.server.downloads import blocks_of, contents_of, files_in, zipped
from trl_ext.server.events import frame
from trl_ext.server.products import models_of
from trl_ext.server.refusals import Refusal
from trl_ext.server.runner import LOG
from trl_ext.server.schemas import SENDS_EVENTS, Chat, EventStream, Push, SavedModel
from trl_ext.server.service import Service, TheJob, TheService
from trl_ext.server.store import JobRecord
from trl_ext.server.tables import RowQuery, read_page

REPORT_POLICY = "sandbox; default-src 'none'; style-src 'unsafe-inline'"

router = APIRouter(prefix="/jobs/{job_id}", tags=["results"])


class Download(StreamingResponse):
    media_type = "application/octet-stream"

    def __init__(self, content: Any, name: str, status_code: int = 200) -> None:
        super().__init__(content, status_code, {"Content-Disposition": f'attachment; filename="{name}"'})


@router.get("/files")
async def list_files(job: TheJob, service: TheService) -> dict[str, int]:
    """Each file of its output, with its size."""
    return await run_in_threadpool(files_in, service.root / job.output)


@router.get("/files/{name:path}", response_class=Download)
async def download_file(name: str, job: TheJob, service: TheService) -> Response:
    folder = service.root / job.output
    if name not in await run_in_threadpool(files_in, folder):
        raise HTTPException(404, "File not found")
    if Path(name).name == CARD:
        return Download([named_card(folder / name, service.names().for_card(job))], CARD)
    return FileResponse(folder / name, media_type=Download.media_type, filename=Path(name).name)


@router.get("/download", response_class=Download)
async def download_all(
    job: TheJob,
    service: TheService,
    model: Annotated[str | None, Query(description="One of the job's `models`, to get only that.")] = None,
) -> Download:
    """Its output as a zip file, without what only resuming needs. A run that stopped gives its checkpoint's model."""
    names, saved = service.names(), models_of(job, service.root)
    chosen = _model(job, model, service) if model else None
    contents = await run_in_threadpool(contents_of, job, chosen, saved, names, service.root)
    if not contents:
        raise HTTPException(404, "The job has made no file yet")
    return Download(zipped(contents), f"{names.file_stem(job, chosen.label if chosen else '')}.zip")


@router.get("/log", response_class=Download)
async def download_log(job: TheJob, service: TheService) -> Download:
    """All that it has logged."""
    path = service.scheduler.folder(job) / LOG
    if not path.exists():
        raise HTTPException(404, "The job has not started")
    # A `FileResponse` announces its length, which a growing file would exceed.
    return Download(blocks_of(path), f"{service.names().file_stem(job, 'log')}.txt")


@router.get("/rows/{table}")
async def read_rows(
    table: Literal["rows", "dropped", "completions", "eval_completions"],
    job: TheJob,
    service: TheService,
    query: Annotated[RowQuery, Query()],
) -> dict[str, Any]:
    """Synthesised or evaluated rows, those that a synthesis dropped, or the samples of an online run."""
    return await run_in_threadpool(read_page, service.root / job.output / f"{table}.jsonl", query)


@router.get("/report", response_class=HTMLResponse)
async def read_report(job: TheJob, service: TheService) -> HTMLResponse:
    """The page of `trl-ext report`."""
    page = service.root / await service.checker.call("report", output=job.output, title=job.title)
    text = service.names().put_into(page.read_text(encoding="utf-8"), html.escape)
    return HTMLResponse(text.encode(errors="replace"), headers={"Content-Security-Policy": REPORT_POLICY})


@router.post("/push")
async def push_to_hub(request: Push, job: TheJob, service: TheService) -> dict[str, str]:
    """Answers once it is uploaded."""
    url = await service.push(job, request.repo_id, request.private, request.hf_token, request.commit_message)
    return {"job_id": job.id, "repo_id": request.repo_id, "repo_url": url}


@router.post("/chat", **SENDS_EVENTS)
async def chat(request: Chat, job: TheJob, service: TheService) -> EventStream:
    """The model's next turn: `piece` events, and then a `result` or an `error`."""
    settings = request.model_dump() | {"model": _model(job, request.model, service).path}

    async def frames() -> AsyncIterator[str]:
        try:
            async with aclosing(service.chat_helper.messages("chat", **settings)) as messages:
                async for message in messages:
                    yield frame(*next(iter(message.items())))
        except Refusal as refusal:
            yield frame("error", refusal.message)

    return EventStream(frames())


def _model(job: JobRecord, path: str | None, service: Service) -> SavedModel:
    if not (saved := models_of(job, service.root)):
        raise Refusal(400, "job_not_completed", "The job has saved no model that transformers loads.")
    if not (found := [model for model in saved if path in (None, model.path)]):
        raise Refusal(400, "invalid_config", f"`model` must be one of {', '.join(model.path for model in saved)}.")
    return found[0]
