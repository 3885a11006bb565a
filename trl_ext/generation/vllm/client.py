"""JSON over HTTP to a vLLM server, with bounded retries."""

import json
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import Any
from urllib.parse import urlsplit

from trl_ext.errors import InputError, logger, printable
from trl_ext.generation.interface import GenerationError

FIRST_PAUSE, LONGEST_PAUSE = 1.0, 30.0  # seconds between tries
BUSY = (408, 429)


class Refusal(InputError):
    """The server understood the request, and would turn it down again."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status


class _Failure(Exception):
    """Another try may go better."""


@dataclass(frozen=True)
class Client:
    """Holds no connection, so any thread may use it. It follows no redirect, and uses no proxy."""

    url: str
    timeout: float
    retries: int

    def call(self, route: str, body: Any = None, is_done: Callable[[Any], bool] = lambda _: True) -> Any:
        """POST `body`, or GET without one. A reply that fails `is_done` counts as a failed try."""
        for attempt in range(self.retries + 1):
            if attempt:
                time.sleep(min(FIRST_PAUSE * 2 ** (attempt - 1), LONGEST_PAUSE))
            try:
                if is_done(reply := self._send(route, body, self.timeout)):
                    return reply
                reason = f"it answered {_excerpt(json.dumps(reply))}"
            except TimeoutError:
                reason = f"no answer within `vllm_request_timeout`, {self.timeout:g} seconds"
            except _Failure as failure:
                reason = str(failure)
        raise GenerationError(
            f"The vLLM server at {self.url} failed `{route}` {self.retries + 1} time(s): {reason}. See its log."
        )

    def wait_until_up(self, seconds: float) -> None:
        deadline, has_spoken = time.monotonic() + seconds, False
        while True:
            try:
                self._send("/health", None, max(deadline - time.monotonic(), FIRST_PAUSE))
                return
            except (TimeoutError, _Failure) as failure:
                if time.monotonic() >= deadline:
                    raise InputError(
                        f"No vLLM server answered at {self.url} within {seconds:g} seconds ({failure}). Start one with "
                        "`VLLM_SERVER_DEV_MODE=1 vllm serve MODEL --host 127.0.0.1`, or correct "
                        "`vllm_server_base_url`, or raise `vllm_server_timeout`."
                    ) from None
            if not has_spoken:
                logger.info(f"Waiting up to {seconds:g} seconds for the vLLM server at {self.url}.")
                has_spoken = True
            time.sleep(FIRST_PAUSE)

    def _send(self, route: str, body: Any, timeout: float) -> Any:
        address = urlsplit(self.url)
        kind = HTTPSConnection if address.scheme == "https" else HTTPConnection
        connection = kind(address.hostname or "", address.port or kind.default_port, timeout=timeout)
        headers = {"Content-Type": "application/json"}
        if key := os.environ.get("VLLM_API_KEY"):
            headers["Authorization"] = f"Bearer {key}"
        try:
            method, content = ("GET", None) if body is None else ("POST", json.dumps(body).encode())
            connection.request(method, address.path + route, content, headers)
            response = connection.getresponse()
            status, text = response.status, response.read().decode(errors="replace")
        except TimeoutError:
            raise
        except (OSError, HTTPException) as error:
            raise _Failure(_excerpt(str(error))) from error
        finally:
            connection.close()  # which also makes vLLM drop a request that timed out
        if status >= 500 or status in BUSY:
            raise _Failure(f"status {status}, {_excerpt(text)}")
        if status >= 300:
            hint = " Set `VLLM_API_KEY` to the server's key." if status == 401 else ""
            raise Refusal(f"The server at {self.url} refused `{route}` with {status}: {_excerpt(text)}{hint}", status)
        try:
            return json.loads(text)
        except ValueError:
            return text  # some routes answer in plain words, or not at all


def _excerpt(text: str) -> str:
    return printable(text.strip()[:500])
