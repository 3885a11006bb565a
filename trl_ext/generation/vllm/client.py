"""JSON over HTTP to a vLLM server, with bounded retries."""

import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import httpx2

from trl_ext.errors import InputError, logger, printable
from trl_ext.generation.interface import GenerationError

FIRST_PAUSE, LONGEST_PAUSE = 1.0, 30.0  # seconds between tries
IDLE = 3.0  # seconds that an unused connection is kept. vLLM closes it after 5, which could cross with a request.
BUSY = (408, 429)


class Refusal(InputError):
    """The server rejected the request, so a retry would fail too."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status


class Failure(Exception):
    """One attempt failed, and a retry may succeed."""


class Client:
    """Any thread may use it. It follows no redirect, and uses no proxy."""

    def __init__(self, url: str, timeout: float, retries: int) -> None:
        self.url, self.timeout, self.retries = url, timeout, retries
        key = os.environ.get("VLLM_API_KEY", "").strip()
        self.connection_options: dict[str, Any] = {
            "base_url": url,
            "headers": {"Authorization": f"Bearer {key}"} if key else {},
            "limits": httpx2.Limits(keepalive_expiry=IDLE),
            "verify": httpx2.create_ssl_context(),  # made once, as that is slow
            "trust_env": False,
        }
        self._http = self._open()

    def call(self, route: str, body: Any = None, is_done: Callable[[Any], bool] = lambda _: True) -> Any:
        """POST `body`, or GET without one. A reply that fails `is_done` counts as a failed try."""
        for pause in self.pauses():
            time.sleep(pause)
            try:
                return self.read(route, self._send(route, body, self.timeout), is_done)
            except Failure as failure:
                reason = str(failure)
        raise self.gave_up(route, reason)

    def call_once(self, route: str, body: Any) -> Any:
        """POST without retries."""
        try:
            with as_failure(self.timeout):
                return self.read(route, self._http.post(route, json=body, timeout=self.timeout))
        except Failure as failure:
            raise GenerationError(f"The vLLM server at {self.url} failed `{route}`: {failure}. See its log.") from None

    def wait_until_up(self, seconds: float) -> None:
        deadline, has_logged = time.monotonic() + seconds, False
        while True:
            try:
                self.read("/health", self._send("/health", None, max(deadline - time.monotonic(), FIRST_PAUSE)))
                return
            except Failure as failure:
                if time.monotonic() >= deadline:
                    raise InputError(
                        f"No vLLM server answered at {self.url} within {seconds:g} seconds ({failure}). Start one with "
                        "`VLLM_SERVER_DEV_MODE=1 vllm serve MODEL --host 127.0.0.1`, or correct "
                        "`vllm_server_base_url`, or raise `vllm_server_timeout`."
                    ) from None
            if not has_logged:
                logger.info(f"Waiting up to {seconds:g} seconds for the vLLM server at {self.url}.")
                has_logged = True
            time.sleep(FIRST_PAUSE)

    def close(self) -> None:
        """Drop the connections. It may be used again."""
        self._http.close()
        self._http = self._open()

    def pauses(self) -> list[float]:
        """The seconds to wait before each try."""
        return [0.0, *(min(FIRST_PAUSE * 2**retry, LONGEST_PAUSE) for retry in range(self.retries))]

    def read(self, route: str, response: httpx2.Response, is_done: Callable[[Any], bool] = lambda _: True) -> Any:
        status = response.status_code
        if status >= 500 or status in BUSY:
            raise Failure(f"status {status}, {_excerpt(response.text)}")
        if status >= 300:
            hint = " Set `VLLM_API_KEY` to the server's key." if status == 401 else ""
            text = _excerpt(response.text)
            raise Refusal(f"The server at {self.url} refused `{route}` with {status}: {text}{hint}", status)
        try:
            reply = response.json()
        except ValueError:
            reply = response.text  # some routes answer in plain words, or not at all
        if not is_done(reply):
            raise Failure(f"it answered {_excerpt(json.dumps(reply))}")
        return reply

    def gave_up(self, route: str, reason: str) -> GenerationError:
        return GenerationError(
            f"The vLLM server at {self.url} failed `{route}` {self.retries + 1} time(s): {reason}. See its log."
        )

    def _open(self) -> httpx2.Client:
        """Each of these few calls has a new connection, since vLLM silently drops a kept one after an error."""
        options: dict[str, Any] = self.connection_options | {"limits": httpx2.Limits(max_keepalive_connections=0)}
        return httpx2.Client(**options)

    def _send(self, route: str, body: Any, timeout: float) -> httpx2.Response:
        with as_failure(timeout):
            return self._http.request("GET" if body is None else "POST", route, json=body, timeout=timeout)


@contextmanager
def as_failure(timeout: float) -> Iterator[None]:
    try:
        yield
    except httpx2.TimeoutException as error:
        raise Failure(f"no answer within {timeout:g} seconds, which `vllm_request_timeout` sets") from error
    except httpx2.RequestError as error:
        raise Failure(_excerpt(str(error) or type(error).__name__)) from error


def _excerpt(text: str) -> str:
    return printable(text.strip()[:500])
