"""`trl-ext serve`."""

import asyncio
import logging
import os
import secrets
import socket
from contextlib import suppress
from pathlib import Path

from trl_ext.cli.flags import options_of, parse
from trl_ext.errors import InputError, import_extra
from trl_ext.runs.folder import check_writable, locked
from trl_ext.server.config import ServerConfig

SUMMARY = "Serve a job queue, an API and a web page. TRL_EXT_TOKEN sets the token; otherwise each start makes one."
MIN_TOKEN_LENGTH = 16


def main(argv: list[str]) -> None:
    config = ServerConfig(**parse({"options": options_of(ServerConfig)}, argv, "trl-ext serve", SUMMARY))
    uvicorn, *_ = (import_extra(name, "server") for name in ("uvicorn", "fastapi", "python_multipart"))
    from trl_ext.server.app import create_app

    token = os.environ.pop("TRL_EXT_TOKEN", None) or secrets.token_urlsafe(24)  # jobs are not to inherit it
    if len(token) < MIN_TOKEN_LENGTH or not (token.isascii() and token.replace("-", "").replace("_", "").isalnum()):
        raise InputError(f"TRL_EXT_TOKEN needs at least {MIN_TOKEN_LENGTH} characters, of letters, digits, - and _.")
    if not all(name is None or os.environ.get(str(name)) for name in (config.endpoints or {}).values()):
        raise InputError("Each of the `endpoints` needs null, or the name of an environment variable that is set.")
    for number, variable in enumerate(filter(None, (config.endpoints or {}).values())):
        os.environ[f"TRL_EXT_KEY_{number}"] = os.environ[variable]  # redaction knows a secret by its variable's name
    root = Path(config.workspace).expanduser().resolve()
    check_writable(root, "workspace")
    with (
        locked(root, "Another server is using {}. Stop it, or choose another `workspace`."),
        _listen(config) as listener,
    ):
        app = create_app(config, root, token)
        address = f"[{config.host}]" if ":" in config.host else config.host
        name = config.allowed_hosts[0] if config.allowed_hosts else address
        print(f"http://{name}:{listener.getsockname()[1]}/#token={token}", flush=True)
        settings = uvicorn.Config(app, log_level="warning", proxy_headers=False, timeout_graceful_shutdown=1)
        server = uvicorn.Server(settings)
        app.state.service.is_closing = lambda: server.should_exit
        logging.getLogger("uvicorn.error").addFilter(_is_no_cancellation)
        with suppress(KeyboardInterrupt):
            server.run([listener])


def _is_no_cancellation(record: logging.LogRecord) -> bool:
    """A stop cuts a chat or a download short, and uvicorn would print that as a crash."""
    return not (record.exc_info and isinstance(record.exc_info[1], asyncio.CancelledError))


def _listen(config: ServerConfig) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
        listener = socket.create_server((config.host, config.port), family=family, backlog=1024)
    except OSError as error:
        raise InputError(f"Cannot listen on {config.host}:{config.port}: {error.strerror}.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return listener
