from typing import Any

from fastapi import APIRouter, HTTPException, UploadFile

from trl_ext.server.schemas import DataCheck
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


@router.post("/checks")
async def check_data(request: DataCheck, service: TheService) -> dict[str, Any]:
    """The layout, the bad rows and the lengths. With a model, also the tokens that carry loss in the first rows."""
    return await service.checker.call("check", **request.model_dump())
