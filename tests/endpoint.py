"""A stand-in for a paid chat API, which can be told to fail. It speaks OpenAI's protocol and Anthropic's."""

import json
import threading
import time
from collections.abc import Callable
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "made-up-key"
_BILLING = threading.Lock()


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


@dataclass
class Reasoner:
    """A model that thinks for `thought` tokens before it gives `answer(request)`. They count against its limit.

    `style` is how a service shows that. The errors are worded as OpenAI's and vLLM's.
    """

    answer: Callable
    style: str = "openai"
    thought: int = 2000
    context: int = 10**6
    billed: int = 0

    def __call__(self, request):
        body = request.body
        limit = body.get("max_completion_tokens") or body.get("max_tokens") or self.context
        if self.style.startswith("openai") and "max_tokens" in body:
            return refusal("Unsupported parameter: 'max_tokens' is not supported. Use 'max_completion_tokens' instead.")
        if self.style.startswith("openai") and body.get("temperature", 1) != 1:
            return refusal("Unsupported value: 'temperature' does not support that. Only the default (1) is supported.")
        if self.style == "hidden" and "seed" in body:
            return refusal('Invalid JSON payload received. Unknown name "seed": Cannot find field.')
        if limit > self.context:
            return refusal(f"This model's maximum context length is {self.context} tokens.")
        is_cut, used = limit < self.thought + 3, min(limit, self.thought + 3)
        with _BILLING:
            self.billed += used
        if is_cut and self.style == "openai with 400":
            return refusal("Could not finish the message because max_tokens or model output limit was reached.")
        return Raw(200, json.dumps(self._envelope("" if is_cut else self.answer(request), is_cut, used)))

    def _envelope(self, text, is_cut, used):
        parts = [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": text}]
        if self.style == "anthropic":
            usage = {"input_tokens": 7, "output_tokens": used}
            return {"content": parts, "stop_reason": "max_tokens" if is_cut else "end_turn", "usage": usage}
        message, usage = {"content": text}, {"prompt_tokens": 7, "completion_tokens": used, "total_tokens": 7 + used}
        if self.style == "vllm":
            message = {"content": text or None, "reasoning": "Hm."}
        elif self.style == "inline":
            message["content"] = "<think>Hm." if is_cut else f"<think>Hm.</think>{text}"
        elif self.style == "parts":
            message["content"] = parts
        elif self.style == "hidden":
            usage["completion_tokens"] = 0 if is_cut else 3
        else:
            usage["completion_tokens_details"] = {"reasoning_tokens": min(used, self.thought)}
        return {"choices": [{"message": message, "finish_reason": "length" if is_cut else "stop"}], "usage": usage}


def refusal(message):
    return Raw(400, json.dumps({"error": {"message": message, "type": "invalid_request_error"}}))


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
def serving(reply=None, port=0):
    """`server.reply(request)` gives the model's text, a status, a `Raw` response, or None to hang up."""
    with _Server(("127.0.0.1", port), _Handler) as server:
        server.reply, server.requests, server.url = reply, [], f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()
