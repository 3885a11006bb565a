"""A stand-in for the Hub that has no repositories, and takes commits."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

HUB_TOKEN = "the-users-own-login"


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body, hub = self.rfile.read(int(self.headers["Content-Length"])), self.server
        if "validate-yaml" in self.path:
            self._reply(200, {})
        elif (login := self.headers["Authorization"]) != f"Bearer {HUB_TOKEN}":
            self._reply(401, {"error": f"{str(login).removeprefix('Bearer ')} is not valid"})
        elif self.path == "/api/repos/create":
            hub.created.append(wanted := json.loads(body))
            self._reply(200, {"url": f"{hub.url}/{wanted['organization']}/{wanted['name']}"})
        elif "/preupload/" in self.path:
            files = [it | {"uploadMode": "regular", "shouldIgnore": False} for it in json.loads(body)["files"]]
            self._reply(200, {"files": files})
        else:
            hub.files += [it["value"]["path"] for it in map(json.loads, body.splitlines()) if it["key"] == "file"]
            self._reply(200, {"commitUrl": f"{hub.url}/owner/name/commit/{'0' * 40}", "commitOid": "0" * 40})

    def do_GET(self):
        self._reply(404, {"error": "Not found"})

    do_HEAD = do_GET

    def _reply(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@contextmanager
def empty_hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as hub:
        hub.url, hub.created, hub.files = f"http://127.0.0.1:{hub.server_port}", [], []
        threading.Thread(target=hub.serve_forever, args=(0.01,)).start()
        try:
            yield hub
        finally:
            hub.shutdown()
