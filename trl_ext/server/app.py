"""Put the routes, the guard and the page together."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse
from fastapi.security import HTTPBearer
from fastapi.staticfiles import StaticFiles

from trl_ext import __version__
from trl_ext.server.config import ServerConfig
from trl_ext.server.dataarc import synthesis, training
from trl_ext.server.guard import Guard
from trl_ext.server.links import link_key
from trl_ext.server.refusals import Refusal
from trl_ext.server.routes import data, jobs, results
from trl_ext.server.schemas import AsciiResponse, Problem
from trl_ext.server.service import Service

STATIC = Path(__file__).with_name("static")


def create_app(config: ServerConfig, root: Path, token: str) -> FastAPI:
    service = Service(config, root)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        queue = asyncio.create_task(service.scheduler.run())
        yield
        queue.cancel()
        service.checker.close()
        service.chat_helper.close()
        await service.scheduler.close()

    app = FastAPI(
        title="trl-ext",
        version=__version__,
        lifespan=lifespan,
        default_response_class=AsciiResponse,
        docs_url=None,  # those pages load scripts from other hosts
        redoc_url=None,
        exception_handlers={Refusal: _refuse, RequestValidationError: _refuse},
    )
    app.state.service = service
    app.add_middleware(Guard, config=config, token=token)
    # `Guard` checks the token. This dependency only declares it in the OpenAPI spec.
    guarded: dict[str, Any] = {"dependencies": [Depends(HTTPBearer(auto_error=False))]}
    guarded["responses"] = {"4XX": {"model": Problem, "content": {"application/json": {}}}}
    for routes in (data, jobs, results, synthesis, training):
        app.include_router(routes.router, prefix="/api", **guarded)
    app.mount("/static", StaticFiles(directory=STATIC))

    @app.get("/", include_in_schema=False)
    async def page() -> FileResponse:
        return FileResponse(STATIC / "index.html")

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "healthy"}

    @app.post("/api/session", **guarded)
    async def open_session(job: str | None = None) -> dict[str, str | None]:
        """Checks the token. As `?key=`, the key opens that job's download, report and files for ten minutes."""
        return {"key": link_key(token, service.job(job).id) if job else None}

    return app


async def _refuse(_: Request, error: Any) -> Response:
    if isinstance(error, RequestValidationError):  # FastAPI's own answer would quote the values, and so any key
        faults = (
            f"`{'.'.join(map(str, fault['loc'][1:] or fault['loc']))}`: {fault['msg']}." for fault in error.errors()
        )
        error = Refusal(422, "invalid_request", " ".join(faults))
    return AsciiResponse(error.body(), error.status)
