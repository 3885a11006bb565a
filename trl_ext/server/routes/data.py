from typing import Any

from fastapi import APIRouter, HTTPException, UploadFile
from fastapi.concurrency import run_in_threadpool

from trl_ext.server.catalog import entries_of
from trl_ext.server.schemas import Catalog, DataCheck, Preview
from trl_ext.server.service import TheService
from trl_ext.server.store import Upload

router = APIRouter(tags=["data"])


@router.post("/uploads", status_code=201)
async def upload(file: UploadFile, service: TheService) -> Upload:
    """Its `path` is what a job's config names."""
    return await service.upload(file)


@router.get("/uploads")
async def list_uploads(service: TheService) -> list[Upload]:
    return service.store.uploads()


@router.delete("/uploads/{upload_id}", status_code=204)
async def delete_upload(upload_id: str, service: TheService) -> None:
    if not (found := [stored for stored in service.store.uploads() if stored.id == upload_id]):
        raise HTTPException(404, "Upload not found")
    await service.delete(found[0])


@router.get("/catalog")
async def list_inputs(service: TheService) -> Catalog:
    """The models and files that a job can name: uploads, the operator's inputs, and what other jobs make."""
    jobs, uploads = service.store.all_jobs(), service.store.uploads()
    entries = await run_in_threadpool(entries_of, jobs, uploads, service.root)
    return Catalog(entries=entries, names=service.names().by_path)


@router.post("/previews")
async def preview_data(request: Preview, service: TheService) -> dict[str, Any]:
    """A file's columns and first rows as they are written, even if its layout is not known."""
    return await service.checker.call("preview", **request.model_dump())


@router.post("/checks")
async def check_data(request: DataCheck, service: TheService) -> dict[str, Any]:
    """The layout, the bad rows and the lengths. With a model, also the tokens that carry loss in the first rows."""
    return await service.checker.call("check", **request.model_dump())
