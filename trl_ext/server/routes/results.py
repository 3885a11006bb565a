import io
import json
import zipfile
from collections import deque
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing
from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import APIRouter, HTTPException, Query
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import FileResponse, HTMLResponse, StreamingResponse

from trl_ext.server.events import frame
from trl_ext.server.refusals import Refusal
from trl_ext.server.schemas import SENDS_EVENTS, Chat, EventStream, Push
from trl_ext.server.service import TheJob, TheService

BLOCK = 2**20
ONLY_FOR_RESUMING = ("checkpoint-", "calls.sqlite", "training_args.bin")
REPORT_POLICY = "sandbox; default-src 'none'; style-src 'unsafe-inline'"

router = APIRouter(prefix="/jobs/{job_id}", tags=["results"])


class Download(StreamingResponse):
    media_type = "application/octet-stream"

    def __init__(self, content: Any, name: str, status_code: int = 200) -> None:
        super().__init__(content, status_code, {"Content-Disposition": f'attachment; filename="{name}"'})


@router.get("/files")
async def list_files(job: TheJob, service: TheService) -> dict[str, int]:
    """Each file of its output, with its size."""
    return await run_in_threadpool(_files, service.root / job.output)


@router.get("/files/{name:path}", response_class=Download)
async def download_file(name: str, job: TheJob, service: TheService) -> FileResponse:
    folder = service.root / job.output
    if name not in await run_in_threadpool(_files, folder):
        raise HTTPException(404, "File not found")
    return FileResponse(folder / name, media_type=Download.media_type, filename=Path(name).name)


@router.get("/download", response_class=Download)
async def download_all(job: TheJob, service: TheService) -> Download:
    """Its output as a zip file, without checkpoints."""
    folder = service.root / job.output
    files = await run_in_threadpool(_files, folder)
    names = [name for name in files if not any(part.startswith(ONLY_FOR_RESUMING) for part in name.split("/"))]
    if not names:
        raise HTTPException(404, "The job has made no file yet")
    return Download(_zipped(folder, names), f"{job.method or job.kind}-{job.id}.zip")


@router.get("/rows/{table}")
async def read_rows(
    table: Literal["rows", "dropped", "completions"],
    job: TheJob,
    service: TheService,
    offset: Annotated[int | None, Query(ge=0, description="Without it, the last rows.")] = None,
    limit: Annotated[int, Query(ge=1, le=200)] = 20,
) -> dict[str, Any]:
    """Synthesised or evaluated rows, those that a synthesis dropped, or the samples of an online run."""

    def read(path: Path) -> dict[str, Any]:
        kept, total = deque[bytes](maxlen=limit), 0
        with path.open("rb") if path.exists() else io.BytesIO() as file:
            for total, line in enumerate((line for line in file if line.endswith(b"\n")), 1):
                if offset is None or offset < total <= offset + limit:
                    kept.append(line)
        return {"rows": list(map(json.loads, kept)), "total": total}

    return await run_in_threadpool(read, service.root / job.output / f"{table}.jsonl")


@router.get("/report", response_class=HTMLResponse)
async def read_report(job: TheJob, service: TheService) -> FileResponse:
    """The page of `trl-ext report`."""
    page = await service.checker.call("report", output=job.output)
    return FileResponse(service.root / page, headers={"Content-Security-Policy": REPORT_POLICY})


@router.post("/push")
async def push_to_hub(request: Push, job: TheJob, service: TheService) -> dict[str, str]:
    """Answers once it is uploaded."""
    url = await service.push(job, request.repo_id, request.private, request.hf_token, request.commit_message)
    return {"job_id": job.id, "repo_id": request.repo_id, "repo_url": url}


@router.post("/chat", **SENDS_EVENTS)
async def chat(request: Chat, job: TheJob, service: TheService) -> EventStream:
    """The model's next turn: `piece` events, and then a `result` or an `error`."""
    if job.status != "completed" or job.kind not in ("train", "export"):
        raise Refusal(400, "job_not_completed", "Only a completed training or export has a model to talk to.")

    async def frames() -> AsyncIterator[str]:
        try:
            async with aclosing(
                service.chat_helper.messages("chat", model=job.output, **request.model_dump())
            ) as messages:
                async for message in messages:
                    yield frame(*next(iter(message.items())))
        except Refusal as refusal:
            yield frame("error", refusal.message)

    return EventStream(frames())


def _files(folder: Path) -> dict[str, int]:
    found = {}
    for path in sorted(folder.rglob("*")):
        name = path.relative_to(folder).as_posix()
        try:
            if "/." not in f"/{name}" and path.is_file() and not path.is_symlink():
                found[name] = path.stat().st_size
        except FileNotFoundError:  # a running job rotates its checkpoints
            continue
    return found


class _Pipe(io.RawIOBase):
    def __init__(self) -> None:
        self._parts: list[bytes] = []

    def write(self, data: Any) -> int:
        self._parts.append(bytes(data))
        return len(data)

    def take(self) -> bytes:
        data, self._parts = b"".join(self._parts), []
        return data


def _zipped(folder: Path, names: list[str]) -> Iterator[bytes]:
    """Build a zip file while it is sent, so that a model needs neither memory nor a second copy on disk."""
    pipe = _Pipe()
    with zipfile.ZipFile(pipe, "w") as archive:
        for name in names:
            with (
                (folder / name).open("rb") as file,
                archive.open(zipfile.ZipInfo.from_file(folder / name, name), "w") as entry,
            ):
                while block := file.read(BLOCK):
                    entry.write(block)
                    yield pipe.take()
    yield pipe.take()
