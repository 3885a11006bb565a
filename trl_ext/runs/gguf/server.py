"""A llama-server of our own, which lasts for one check."""

import ctypes
import os
import secrets
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import httpx2
import torch
from torch import Tensor

from trl_ext.data.messages import Message
from trl_ext.errors import InputError
from trl_ext.runs.gguf.tools import failure
from trl_ext.runs.probes import LISTED

HOST = "127.0.0.1"
PATIENCE = 900  # seconds, for loading the model and for each request
PR_SET_PDEATHSIG = 1


class Server:
    def __init__(self, client: httpx2.Client) -> None:
        self._client = client

    def tokens(self, prompt: str | list[Message], **template_options: Any) -> list[int]:
        """What the model is given for a prompt. The chat endpoint takes the same two steps."""
        if not isinstance(prompt, str):
            prompt = self._post("/apply-template", messages=prompt, chat_template_kwargs=template_options)["prompt"]
        return self._post("/tokenize", content=prompt, add_special=True, parse_special=True)["tokens"]

    def log_probs(self, context: list[int], tokens: Tensor) -> Tensor:
        """Of `tokens` after `context`. One that is too unlikely to be listed counts as the last that is."""
        # The server lists nothing for a token that is half a character, so it is made to pick a whole one.
        answer = self._complete(context, 1, n_probs=LISTED, logit_bias=self._forcing(self._letter))
        (position,) = answer["completion_probabilities"]
        listed = {each["id"]: each["logprob"] for each in position["top_logprobs"]}
        if None in listed.values():
            raise InputError("In llama.cpp, the file's log-probabilities are not finite. Try `--quantize bf16`.")
        least = min(listed.values())
        return torch.tensor([listed.get(token, least) for token in tokens.tolist()], dtype=torch.float64)

    def stops_at(self, context: list[int], token: int) -> bool:
        answer = self._complete(context, 2, logit_bias=self._forcing(token))
        return answer["stop_type"] == "eos" and answer["tokens_predicted"] == 1

    def reply(self, context: list[int], length: int) -> tuple[str | None, bool]:
        """The greedy reply, and whether it ended. The server gives none whose bytes are not valid UTF-8."""
        try:
            answer = self._complete(context, length)
        except InputError as error:
            if "Failed to parse" not in str(error):
                raise
            return None, False
        return answer["content"], answer["stop_type"] == "eos"

    def _complete(self, context: list[int], length: int, **options: Any) -> dict[str, Any]:
        return self._post("/completion", prompt=context, n_predict=length, temperature=0, cache_prompt=True, **options)

    @cached_property
    def _letter(self) -> int:
        return self._post("/tokenize", content="a")["tokens"][-1]

    @staticmethod
    def _forcing(token: int) -> list[list[float]]:
        return [[token, 1e4]]

    def _post(self, path: str, **body: Any) -> dict[str, Any]:
        response = self._client.post(path, json=body)
        if response.is_error:
            raise InputError(f"llama.cpp cannot run the file, so it was not kept. Its server says: {response.text}")
        return response.json()


@contextmanager
def serving(program: Path, file: Path, context: int, log: Path) -> Iterator[Server]:
    """Only this process can use the server: it is on the loopback address, and has a key."""
    with socket.create_server((HOST, 0)) as free:
        port = free.getsockname()[1]
    key = secrets.token_hex()
    # The user's own settings for llama-server could load another template or model.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}
    command = [program, "--model", file, "--host", HOST, "--port", port, "--ctx-size", context, "--parallel", 1]
    command += ["--threads", torch.get_num_threads(), "--cache-ram", 0, "--jinja", "--no-warmup"]
    with log.open("wb") as output:
        process = subprocess.Popen(
            list(map(str, command)),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            env=environment | {"LLAMA_API_KEY": key},
            preexec_fn=_ending_with_us(),
        )
    try:
        headers = {"Authorization": f"Bearer {key}"}
        with httpx2.Client(
            base_url=f"http://{HOST}:{port}", headers=headers, timeout=PATIENCE, trust_env=False
        ) as client:
            _wait(client, process, log)
            yield Server(client)
    except httpx2.TransportError as error:
        raise OSError(f"llama-server stopped answering ({error}): {failure(log)}") from error
    finally:
        process.kill()
        process.wait()


def _ending_with_us() -> Callable[[], Any] | None:
    """Linux can end the server even if this process is killed, as it may be for want of memory."""
    return partial(ctypes.CDLL(None).prctl, PR_SET_PDEATHSIG, signal.SIGKILL) if sys.platform == "linux" else None


def _wait(client: httpx2.Client, process: subprocess.Popen[bytes], log: Path) -> None:
    deadline = time.monotonic() + PATIENCE
    while process.poll() is None:
        with suppress(httpx2.ConnectError):
            if client.get("/health").is_success:
                return
        if time.monotonic() > deadline:
            raise OSError(f"llama-server did not load the file in {PATIENCE} seconds.")
        time.sleep(0.05)
    raise InputError(f"llama.cpp cannot load the file, so it was not kept. A newer llama.cpp may. {failure(log)}")
