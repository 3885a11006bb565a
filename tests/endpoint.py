"""A stand-in for a paid chat API, which can be told to fail. It speaks OpenAI's protocol and Anthropic's."""

import json
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "made-up-key"


@dataclass
class Raw:
    status: int = 200
    body: str = json.dumps({"error": {"message": f"no, {KEY}"}})
    headers: dict = field(default_factory=lambda: {"Retry-After": "0.01", "Location": "/elsewhere"})


@dataclass
class Request:
    path: str
    headers: dict
    body: dict
    time: float

    @property
    def text(self):
        content = self.body["messages"][-1]["content"]
        return content if isinstance(content, str) else content[-1]["text"]


def _envelope(path, text):
    if path.endswith("/messages"):
        usage = {"input_tokens": 7, "output_tokens": 3}
        return {"content": [{"type": "text", "text": text}], "stop_reason": "end_turn", "usage": usage}
    usage = {"prompt_tokens": 7, "completion_tokens": 3}
    return {"choices": [{"message": {"content": text}, "finish_reason": "stop"}], "usage": usage}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        request = Request(self.path, self.headers, body, time.monotonic())
        self.server.requests.append(request)
        if (reply := self.server.reply(request)) is None:
            return
        if isinstance(reply, str):
            reply = Raw(200, json.dumps(_envelope(self.path, reply)))
        reply = Raw(reply) if isinstance(reply, int) else reply
        with suppress(ConnectionError):
            self.send_response(reply.status)
            for name, value in (reply.headers | {"Content-Type": "application/json"}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(reply.body.encode())

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 256


@contextmanager
def serving(reply=None):
    """`server.reply(request)` gives the model's text, a status, a `Raw` response, or None to hang up."""
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.reply, server.requests, server.url = reply, [], f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()
