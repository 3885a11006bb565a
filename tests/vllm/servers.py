"""Start real vLLM servers on the loopback address, and make tiny models that they can serve."""

import os
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

from tests.distributed.launching import free_port, launch
from tests.text import tiny_tokenizer
from tests.tiny import tiny_model

PYTHON = os.environ.get("VLLM_PYTHON") or (sys.executable if find_spec("vllm") else None)
NCCL = '--weight-transfer-config={"backend": "nccl"}'
ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo",
    "PYTHONDONTWRITEBYTECODE": "",  # or each process compiles vLLM anew, as uv installs no bytecode
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_SERVER_DEV_MODE": "1",
}
SIZES = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 32}  # vLLM's kernels know no smaller head
FLAGS = ["--host=127.0.0.1", "--max-model-len=256", "--max-num-seqs=32", "--max-num-batched-tokens=8192"]


def servable(name="llama", **overrides):
    return tiny_model(name, **SIZES | {"tie_word_embeddings": True} | overrides).eval()


def save_servable(folder, name="llama", **overrides):
    model = servable(name, **overrides)
    model.generation_config.update(do_sample=True, top_k=1, repetition_penalty=5.0)  # which must never apply
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


@dataclass
class Server:
    url: str
    process: subprocess.Popen

    def kill(self):
        if self.process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)  # its own group, with the engine and the workers
            self.process.wait()


@contextmanager
def real_server(model, *flags, gpus=""):
    port = free_port()
    module = "vllm.entrypoints.openai.api_server"  # `vllm serve` fails where the package is named vllm-cpu
    command = [PYTHON, "-m", module, f"--model={model}", f"--port={port}", "--enforce-eager"]
    # The worker then shares the engine's process, as it does on one GPU.
    environment = _environment(gpus) | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    with tempfile.TemporaryDirectory() as folder, (log := Path(folder) / "log").open("wb") as output:
        process = subprocess.Popen(
            [*command, *FLAGS, *flags], env=environment, stdout=output, stderr=output, process_group=0
        )
        server, deadline = Server(f"http://127.0.0.1:{port}", process), time.monotonic() + 600
        try:
            while b"Application startup complete" not in log.read_bytes():
                assert process.poll() is None and time.monotonic() < deadline, "vLLM did not start"
                time.sleep(0.5)
            yield server
        finally:
            server.kill()
            print(log.read_text(encoding="utf-8", errors="replace")[-30000:])


def run_beside_vllm(name, *arguments, gpus="", in_two_processes=False):
    """Run a module of this folder. vLLM's environment comes first, and ours supplies what it lacks."""
    script = f"import runpy, sys; sys.path.append({sysconfig.get_path('purelib')!r}); "
    script += f"runpy.run_module('tests.vllm.{name}', run_name='__main__')"
    command = [PYTHON, "-c", script, *arguments]
    if in_two_processes:
        with tempfile.TemporaryDirectory() as cache, patch.dict(os.environ, _environment(gpus)):
            done = launch("--no-python", *command, cache=cache)
    else:
        done = subprocess.run(command, env=_environment(gpus), capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-6000:]
    return done.stdout


def _environment(gpus):
    return os.environ | ENVIRONMENT | {"CUDA_VISIBLE_DEVICES": gpus}
