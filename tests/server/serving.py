"""A real `trl-ext serve`, in a process of its own."""

import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress

import httpx2
import psutil
import torch
from safetensors.torch import load_file

from tests.commands import write_jsonl
from tests.endpoint import KEY
from tests.text import make_rows

MODEL, PAIRS = "inputs/tiny", "inputs/pairs.jsonl"
TRAINING = {"model_name_or_path": MODEL, "dataset_name": PAIRS, "per_device_train_batch_size": 2, "max_steps": 2}
ENDLESS = {"max_steps": 10**6, "lr_scheduler_type": "constant"}


def wait_for(find, seconds=180):
    deadline = time.monotonic() + seconds
    while not (found := find()):
        assert time.monotonic() < deadline, "It did not happen in time."
        time.sleep(0.05)
    return found


def frames_of(response):
    """Server-sent events, each as a dict of its fields."""
    assert response.status_code == 200, response.read()
    frame = {}
    for line in response.iter_lines():
        name, _, value = line.partition(": ")
        if name:
            frame[name] = json.loads(value) if name == "data" else value
        elif frame:
            yield frame
            frame = {}


def weights_in(folder):
    return torch.cat([it.flatten() for _, it in sorted(load_file(folder / "model.safetensors").items())])


def refusal(response, status=400):
    assert response.status_code == status, response.text
    return "{code}: {message}".format(**response.json()["detail"]["error"])


class Server:
    def __init__(self, root, tiny, hub, *flags, has_llama_cpp=False):
        if not root.exists():
            shutil.copytree(tiny, root / MODEL)
            write_jsonl(root / PAIRS, make_rows("chat_pair", 12))
        self.root, self._flags = root, list(map(str, flags))
        self._environment = {"HF_ENDPOINT": hub.url, "HF_HUB_DISABLE_XET": "1", "HF_HOME": str(root.parent / "hf")}
        self._environment |= {"TEACHER": KEY, "OMP_NUM_THREADS": "1", "TRL_EXT_CACHE": str(root.parent / "cache")}
        if not has_llama_cpp:
            folders = os.environ["PATH"].split(os.pathsep)
            self._environment["PATH"] = os.pathsep.join(
                it for it in folders if not shutil.which("llama-server", path=it)
            )

    def start(self, *flags, **streams):
        command = [sys.executable, "-m", "trl_ext", "serve", "--workspace", self.root, "--port", "0"]
        self.process = subprocess.Popen(
            [*command, *self._flags, *flags],
            env=os.environ | self._environment,
            stdout=subprocess.PIPE,
            text=True,
            **streams,
        )
        self.link = self.process.stdout.readline().strip()
        self.url, self.token = self.link.split("/#token=")
        self.api = httpx2.Client(base_url=f"{self.url}/api", headers={"Authorization": f"Bearer {self.token}"})
        self.api.timeout = 180
        return self

    __enter__ = start

    def __exit__(self, *_):
        self.kill_all()

    def processes(self):
        """Its jobs' and its helpers'."""
        return [it for it in psutil.process_iter(["cwd"]) if it.info["cwd"] == str(self.root)]

    def kill_all(self):
        self.process.kill()
        self.process.communicate()
        for process in self.processes():
            with suppress(psutil.Error):
                process.kill()

    def ask(self, kind, config, **more):
        return self.api.post("/jobs", json={"kind": kind, "config": config, **more})

    def create(self, kind, config, **more):
        response = self.ask(kind, config, **more)
        assert response.status_code == 201, response.text
        return response.json()

    def train(self, method="dpo", **options):
        return self.create("train", TRAINING | options, method=method)

    def read(self, job):
        return self.api.get(f"/jobs/{job['id']}").json()

    def events(self, job, after=0):
        with self.api.stream("GET", f"/jobs/{job['id']}/events", headers={"Last-Event-ID": str(after)}) as response:
            yield from frames_of(response)

    def ended(self, job, status="completed"):
        log = [it["data"] for it in self.events(job) if it["event"] == "log"]
        job = self.read(job)
        assert job["status"] == status, "\n".join([str(job["error"]), *log[-30:]])
        return job

    def reaches(self, job, step):
        assert any(it["event"] == "metrics" and it["data"]["step"] >= step for it in self.events(job)), self.read(job)

    def holds(self, secret):
        return [path for path in self.root.rglob("*") if path.is_file() and secret.encode() in path.read_bytes()]
