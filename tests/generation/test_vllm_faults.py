"""What needs no vLLM: its options, and a server that fails. tests/vllm has the real one."""

import json
import sys
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
import torch
from peft import LoraConfig

from tests.distributed.launching import free_port
from tests.training import build
from trl_ext import GRPOConfig, InputError
from trl_ext.generation.interface import GenerationError
from trl_ext.generation.vllm import client, concurrency, nccl

ANSWER = {"version": "1.0", "world_size": 1}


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
                self.wfile.write(json.dumps(ANSWER).encode())

        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.do_GET()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", left
        server.shutdown()


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(client, "FIRST_PAUSE", 0.01)


def test_a_busy_or_slow_server_is_tried_again():
    with answering(429, 500, None, 200) as (url, _):
        assert client.Client(url, 0.5, 3).call("/x") == ANSWER


def test_retries_are_bounded():
    with answering(503, 503, 200) as (url, left), pytest.raises(GenerationError, match=r"2 time.*503"):
        client.Client(url, 5, 1).call("/x")
    assert left == [200]


def test_a_refusal_is_not_repeated():
    with answering(401, 200) as (url, left), pytest.raises(InputError, match="VLLM_API_KEY"):
        client.Client(url, 5, 3).call("/x")
    assert left == [200]


class Queue(ThreadingHTTPServer):
    """Answers one POST at a time, after `seconds`. If it `counts`, its metrics show that it is at work."""

    request_queue_size = 256

    def __init__(self, seconds, counts=False):
        turn, self.connections = threading.Lock(), set()

        class Handler(BaseHTTPRequestHandler):
            protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

            def do_POST(handler):
                self.connections.add(handler.client_address)
                body = handler.rfile.read(int(handler.headers["Content-Length"]))
                with turn:
                    time.sleep(seconds)
                handler.answer(body)

            def do_GET(handler):
                handler.answer(f"vllm:generation_tokens_total {time.monotonic() if counts else 0}".encode())

            def answer(handler, body):
                with suppress(OSError):
                    handler.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))

        super().__init__(("127.0.0.1", 0), Handler)
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def ask(self, count, timeout):
        requests = [lambda number=number: ("/x", number) for number in range(count)]
        try:
            return concurrency.call_all(
                client.Client(f"http://127.0.0.1:{self.server_port}", timeout, 0), requests, _any
            )
        finally:
            self.shutdown()
            self.server_close()


def _any(_):
    return True


@pytest.mark.parametrize(("seconds", "counts", "count"), [(0.1, False, 15), (1.5, True, 1)], ids=["queued", "long"])
def test_the_timeout_does_not_run_while_the_server_makes_progress(seconds, counts, count):
    assert Queue(seconds, counts).ask(count, timeout=1) == list(range(count))


def test_a_server_that_is_stuck_is_given_up():
    with pytest.raises(GenerationError, match=r"no progress for 0\.2 seconds"):
        Queue(5).ask(3, timeout=0.2)


def test_connections_are_kept(monkeypatch):
    monkeypatch.setattr(concurrency, "MAX_REQUESTS", 4)
    server = Queue(0)
    assert server.ask(40, timeout=20) == list(range(40)) and len(server.connections) <= 4


@pytest.fixture
def communicator(monkeypatch):
    """Of a vLLM whose broadcasts, as NCCL's to a dead peer, end only when they are aborted."""
    aborted = threading.Event()
    made = SimpleNamespace(disabled=False, group=SimpleNamespace(), destroy=aborted.set, aborted=aborted)
    vllm = SimpleNamespace(__version__="1.0+cpu", trainer_init=lambda _: made)
    vllm.packed_nccl_broadcast_producer = lambda *_: aborted.wait()
    for name in ("vllm", f"{nccl.TRANSFER}.nccl_common", f"{nccl.TRANSFER}.packed_tensor"):
        monkeypatch.setitem(sys.modules, name, vllm)
    monkeypatch.setattr(nccl, "DEVICE_TYPES", ("cpu",))
    monkeypatch.delenv("VLLM_HOST_IP", raising=False)
    return made


def link(url, backend="nccl", port=None):
    return nccl.Link(client.Client(url, 0.5, 0), backend, torch.device("cpu"), port or free_port())


@pytest.mark.parametrize(("last", "words"), [(500, "status 500"), (200, "did not end within")])
def test_a_broadcast_that_hangs_is_aborted(communicator, last, words):
    with answering(200, 200, 200, 200, last) as (url, _), pytest.raises(GenerationError, match=words):
        link(url).send([{"weight": torch.ones(2)}])
    assert communicator.aborted.is_set()


def test_each_obstacle_to_nccl_is_named(communicator):
    with answering() as (url, _), pytest.raises(nccl.Unavailable, match="--weight-transfer-config"):
        link(url, backend=None)
    with answering(200, 200, 500) as (url, _), pytest.raises(nccl.Unavailable, match="did not join"):
        link(url)
    with answering(200) as (url, _), pytest.raises(nccl.Unavailable, match="cannot listen.*vllm_group_port"):
        link(url, port=int(url.rpartition(":")[2]))
    communicator.disabled = True
    with answering(200, 200, 200) as (url, _), pytest.raises(nccl.Unavailable, match="cannot load NCCL"):
        link(url)
    sys.modules["vllm"].__version__ = "2.0"
    with answering(200) as (url, _), pytest.raises(nccl.Unavailable, match=r"runs vLLM 1\.0, and 2\.0"):
        link(url)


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
        ({"use_vllm": True, "vllm_group_port": 5}, "vllm_mode='server'"),
        ({"use_vllm": True, "vllm_overlap": True}, "vllm_mode='server'"),
        ({"use_vllm": True, "vllm_mode": "server", "vllm_server_base_url": "ftp://x"}, "must give an address"),
    ],
)
def test_options_that_would_do_nothing_are_refused(options, words, tmp_path):
    with pytest.raises(InputError, match=words):
        GRPOConfig(str(tmp_path), **options)
