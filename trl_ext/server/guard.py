"""What every request must pass before any route sees it."""

import json
import secrets
from typing import Any
from urllib.parse import urlsplit

from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from trl_ext.server import links
from trl_ext.server.config import ServerConfig
from trl_ext.server.refusals import Refusal

LARGEST_JSON = 2**20
TAKE_FILES = ("/api/uploads", "/api/sdg", "/api/train")
HEADERS = {
    b"content-security-policy": b"default-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'",
    b"x-content-type-options": b"nosniff",
    b"referrer-policy": b"no-referrer",
    b"cache-control": b"no-cache",
}


class Guard:
    def __init__(self, app: ASGIApp, config: ServerConfig, token: str) -> None:
        self._app, self._token, self._largest_upload = app, token, round(config.max_upload_mb * 1e6)
        self._hosts = {name.lower() for name in ("localhost", "127.0.0.1", "::1", config.host, *config.allowed_hosts)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        request, size = HTTPConnection(scope), 0
        is_upload = scope["path"] in TAKE_FILES and request.headers.get("content-type", "").startswith("multipart/")
        limit = self._largest_upload if is_upload else LARGEST_JSON
        too_large = Refusal(413, "too_large", f"This request may have {limit / 1e6:,.3g} MB at most.")

        async def receive_within_limit() -> Message:
            nonlocal size
            message = await receive()
            size += len(message.get("body", b""))
            if size > limit:
                raise HTTPException(too_large.status, too_large.body()["detail"])
            return message

        async def send_with_headers(message: Any) -> None:
            if message["type"] == "http.response.start":
                own = dict(message["headers"])
                defaults = [(name, value) for name, value in HEADERS.items() if name not in own]
                message["headers"] = [*message["headers"], *defaults]
            await send(message)

        refusal = self._refusal(request)
        if not refusal and int(request.headers.get("content-length", 0)) > limit:
            refusal = too_large
        app = Response(json.dumps(refusal.body()), refusal.status, None, "application/json") if refusal else self._app
        await app(scope, receive_within_limit, send_with_headers)

    def _refusal(self, request: HTTPConnection) -> Refusal | None:
        host, origin, path = request.headers.get("host", ""), request.headers.get("origin"), request.scope["path"]
        if _host_name(host) not in self._hosts:
            return Refusal(403, "foreign_host", "The operator has not listed this name in `--allowed_hosts`.")
        if origin not in (None, f"http://{host}", f"https://{host}"):
            return Refusal(403, "foreign_origin", "Requests from other origins are refused.")
        if path in ("/", "/health") or path.startswith("/static/"):  # these are the same on every server
            return None
        if request.headers.get("sec-fetch-site", "none") not in ("same-origin", "none"):
            return Refusal(403, "foreign_origin", "Requests from other origins are refused.")
        given = request.headers.get("authorization", "").removeprefix("Bearer ")
        if not given and request.scope.get("method") == "GET" and (key := request.query_params.get("key")):
            if links.opens(key, path, self._token):
                return None
            return Refusal(401, "unauthorised", "This link has expired. Follow it again from the job's page.")
        if not secrets.compare_digest(given.encode(), self._token.encode()):
            return Refusal(
                401, "unauthorised", "Send the token of the start-up link, as `Authorization: Bearer TOKEN`."
            )
        return None


def _host_name(host: str) -> str | None:
    try:
        parts = urlsplit(f"//{host}")
        return parts.hostname if parts.netloc == host and "@" not in host and parts.port != 0 else None
    except ValueError:
        return None
