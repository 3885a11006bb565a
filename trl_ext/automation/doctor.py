"""Check the installation and the machine. Nothing is changed."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import Requirement

from trl_ext.errors import InputError

MIN_DISK_GB = 5
# For each extra: its package, and a program that fails unless that works here.
EXTRAS = {
    "peft": ("peft", "import peft"),
    "deepspeed": ("deepspeed", "import deepspeed"),
    "quantization": (
        "bitsandbytes",
        "import bitsandbytes, torch; device = 'cuda' if torch.cuda.is_available() else 'cpu'\n"
        "bitsandbytes.functional.quantize_4bit(torch.ones(64, 64, device=device), quant_type='nf4')",
    ),
    "vllm": ("vllm", "import vllm"),
    "endpoints": ("openai", "import openai"),
    "synthesis": ("pypdfium2", "import bm25s, bs4, docx, pypdfium2, sentence_transformers"),
    "gguf": ("gguf", "import gguf, sentencepiece"),
    "server": ("fastapi", "import fastapi, python_multipart, uvicorn"),
}
DEVICES = """
import json, torch
from trl_ext.runtime import best_device
from trl_ext.models.devices import has_bf16, has_fast_fp16_alone
device = best_device()
assert torch.ones(2, device=device).sum().item() == 2
gpus = [torch.cuda.get_device_properties(number) for number in range(torch.cuda.device_count())]
names = [f"{gpu.name} ({gpu.total_memory / 1e9:.0f} GB)" for gpu in gpus]
found = {"type": device.type, "gpus": names, "cuda": torch.version.cuda}
print(json.dumps(found | {"bf16": has_bf16(device), "fp16": has_fast_fp16_alone()}))
"""


class Finding(NamedTuple):
    subject: str
    status: str  # ok; absent, for what only some runs need; or fault
    detail: str
    fix: str = ""


def examine() -> Iterator[Finding]:
    yield from _versions()
    yield from _devices()
    yield from (_extra(name, *how) for name, how in EXTRAS.items())
    yield _sandbox()
    yield _llama_cpp()
    yield from _disks()


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _versions() -> Iterator[Finding]:
    if _version("trl-ext") is None:
        yield Finding("versions", "fault", "trl-ext is not installed", "pip install .")
        return
    faults = []
    for wanted in map(Requirement, metadata.requires("trl-ext") or ()):
        found = _version(wanted.name)
        is_missing = found is None and wanted.marker is None  # an extra's requirements have a marker
        is_wrong_version = found is not None and not wanted.specifier.contains(found, prereleases=True)
        if is_missing or is_wrong_version:
            detail = f"{found or 'nothing'} is installed, and {wanted.specifier} is needed"
            faults.append(Finding(wanted.name, "fault", detail, f"pip install '{wanted.name}{wanted.specifier}'"))
    shown = ", ".join(f"{name} {_version(name)}" for name in ("trl-ext", "torch", "transformers", "accelerate", "trl"))
    yield from dict.fromkeys(faults) or [Finding("versions", "ok", f"Python {sys.version.split()[0]}, {shown}")]


def _run(program: str) -> tuple[bool, str]:
    """Run Python code in another process, since a broken extension can crash. Returns success, and the last line."""
    with tempfile.TemporaryDirectory() as scratch:
        environment = os.environ | {"TRITON_CACHE_DIR": scratch, "PYTHONDONTWRITEBYTECODE": "1"}
        try:
            done = subprocess.run([sys.executable, "-c", program], capture_output=True, env=environment, timeout=300)
        except subprocess.TimeoutExpired:
            return False, "it hangs"
    output = (done.stderr if done.returncode else done.stdout).decode(errors="replace").strip()
    return not done.returncode, output.rpartition("\n")[2]


def _devices() -> Iterator[Finding]:
    works, line = _run(DEVICES)
    if not works:
        yield Finding("devices", "fault", line, "pip install --force-reinstall torch")
        return
    found = json.loads(line)
    is_hidden = "CUDA_VISIBLE_DEVICES" in os.environ
    if not found["gpus"] and shutil.which("nvidia-smi") and not is_hidden:
        cause = f"the driver does not run CUDA {found['cuda']}" if found["cuda"] else "torch was built without CUDA"
        yield Finding(
            "devices", "fault", f"NVIDIA's driver is installed, but {cause}", "pip install --force-reinstall torch"
        )
    else:
        yield Finding("devices", "ok", ", ".join(found["gpus"]) or f"{found['type']}, {os.cpu_count()} cores")
    if found["bf16"]:
        yield Finding("bf16", "ok", "pass --bf16 to use it" if found["type"] == "cpu" else "it is the default")
    else:
        yield Finding("bf16", "absent", "training is in fp16" if found["fp16"] else "training is in float32")


def _extra(name: str, package: str, program: str) -> Finding:
    if (version := _version(package)) is None:
        return Finding(package, "absent", "not installed", f"pip install '.[{name}]'")
    works, line = _run(program)
    if not works:
        return Finding(package, "fault", line, f"pip install --force-reinstall --no-deps {package}=={version}")
    if package == "deepspeed" and sys.platform == "linux" and not shutil.which("c++"):
        return Finding(package, "fault", "it has no compiler for its extensions", "apt install g++")
    return Finding(package, "ok", version)


def _sandbox() -> Finding:
    from trl_ext.rewards.sandbox import Sandbox

    if not shutil.which("bwrap"):
        return Finding("sandbox", "absent", "the code reward needs bubblewrap, on Linux", "apt install bubblewrap")
    sandbox = Sandbox(30, 1024, isolated=True)
    try:
        if sandbox.passes("x = 1", "assert x") and not sandbox.passes("x = 0", "assert x"):
            return Finding("sandbox", "ok", "it tells a right program from a wrong one")
        cause = "it misjudges the simplest program"
    except InputError as error:
        cause = str(error).splitlines()[0]
    return Finding("sandbox", "fault", cause, "sysctl -w kernel.apparmor_restrict_unprivileged_userns=0")


def _llama_cpp() -> Finding:
    from trl_ext.runs.gguf.tools import INSTALL, TOOLS, locate

    found = locate()
    if missing := [name for name in TOOLS if name not in found]:
        return Finding("llama.cpp", "absent", f"a GGUF export needs {', '.join(missing)} on PATH", INSTALL)
    works, line = _run(f"import subprocess; subprocess.run([{str(found['llama-server'])!r}, '--version'], check=True)")
    if not works:
        return Finding("llama.cpp", "fault", line, INSTALL)
    return Finding("llama.cpp", "ok", f"in {found['llama-server'].parent}")


def _disks() -> Iterator[Finding]:
    from huggingface_hub.constants import HF_HUB_CACHE

    from trl_ext.cache import cache_home

    places = [
        ("disk here", Path.cwd(), "cd FOLDER"),
        ("disk for models", Path(HF_HUB_CACHE), "export HF_HOME=FOLDER"),
        ("disk for the cache", cache_home(), "export TRL_EXT_CACHE=FOLDER"),
    ]
    for subject, path, fix in places:
        folder = next(parent for parent in (path.absolute(), *path.absolute().parents) if parent.exists())
        free = shutil.disk_usage(folder).free / 1e9
        if not (folder.is_dir() and os.access(folder, os.W_OK)):
            yield Finding(subject, "fault", f"cannot write to {path}", fix)
        elif free < MIN_DISK_GB:
            yield Finding(subject, "fault", f"{free:.0f} GB free in {path}", fix)
        else:
            yield Finding(subject, "ok", f"{free:.0f} GB free in {path}")
