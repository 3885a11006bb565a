"""What needs no vLLM: its options, and a server that fails. tests/vllm has the real one."""

import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from peft import LoraConfig

from tests.training import build
from trl_ext import GRPOConfig, InputError
from trl_ext.generation.interface import GenerationError
from trl_ext.generation.vllm import client


@contextmanager
def answering(*statuses):
    """Each request gets the next status, or for `None` an answer that comes too late."""
    left = list(statuses)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if (status := left.pop(0)) is None:
                return time.sleep(1)
            with suppress(OSError):
                self.send_response(status)
                self.end_headers()
                self.wfile.write(b'{"fine": true}')

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", left
        server.shutdown()


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(client, "FIRST_PAUSE", 0.01)


def test_a_busy_or_slow_server_is_tried_again():
    with answering(429, 500, None, 200) as (url, _):
        assert client.Client(url, 0.5, 3).call("/x") == {"fine": True}


def test_retries_are_bounded():
    with answering(503, 503, 200) as (url, left), pytest.raises(GenerationError, match=r"2 time.*503"):
        client.Client(url, 5, 1).call("/x")
    assert left == [200]


def test_a_refusal_is_not_repeated():
    with answering(401, 200) as (url, left), pytest.raises(InputError, match="VLLM_API_KEY"):
        client.Client(url, 5, 3).call("/x")
    assert left == [200]


def test_a_server_without_its_development_routes_is_named(tmp_path):
    with answering(200, 404) as (url, _), pytest.raises(InputError, match="VLLM_SERVER_DEV_MODE=1"):
        build("GRPO", tmp_path, use_vllm=True, vllm_mode="server", vllm_server_base_url=url)


def test_an_adapter_that_vllm_would_misread_is_refused(tmp_path):
    with pytest.raises(InputError, match="use_dora"):
        build("GRPO", tmp_path, use_vllm=True, peft_config=LoraConfig(use_dora=True))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"vllm_mode": "server"}, "no effect without vLLM"),
        ({"use_vllm": True, "vllm_overlap": True}, "vllm_mode='server'"),
        ({"use_vllm": True, "vllm_mode": "server", "vllm_server_base_url": "ftp://x"}, "must give an address"),
    ],
)
def test_options_that_would_do_nothing_are_refused(options, words, tmp_path):
    with pytest.raises(InputError, match=words):
        GRPOConfig(str(tmp_path), **options)
