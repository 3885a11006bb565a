"""Run llama.cpp's converter and quantiser."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch

from trl_ext.errors import InputError
from trl_ext.runs.gguf.tools import Gguf, LlamaCpp, failure

Metadata = dict[str, int | bool]
SENTENCEPIECE = "tokenizer.model"


def prepare(folder: Path, tokenizer: Any, homes: list[Path], trust_remote_code: bool) -> None:
    """Give a saved model's folder what the converter reads, and transformers no longer saves.

    `homes` are the folders that the tokenizer may have come from.
    """
    if original := next((home / SENTENCEPIECE for home in homes if (home / SENTENCEPIECE).is_file()), None):
        shutil.copyfile(original, folder / SENTENCEPIECE)
    added = {number: token.__getstate__() for number, token in tokenizer.added_tokens_decoder.items()}
    for name, additions in (("config.json", {}), ("tokenizer_config.json", {"added_tokens_decoder": added})):
        config = json.loads((folder / name).read_bytes()) | additions
        if not trust_remote_code:  # for some architectures, the converter runs the code that this names
            config.pop("auto_map", None)
        (folder / name).write_text(json.dumps(config), encoding="utf-8")


def convert(tools: LlamaCpp, folder: Path, file: Path, name: str) -> None:
    """In float32, so that the weights are rounded only once."""
    command = [sys.executable, tools.converter, folder, "--outfile", file, "--outtype", "f32", f"--model-name={name}"]
    if not _run(command, log := file.with_suffix(".log")):
        raise InputError(
            f"llama.cpp cannot convert this model. {failure(log)}\nIf it lacks the architecture or the tokenizer, "
            "a newer one may have it: build a checkout of llama.cpp, and name its folder with `--llama_cpp`."
        )


def quantize(gguf: Gguf, exact: Path, file: Path, metadata: Metadata) -> None:
    overrides = [f"{key}={type(value).__name__}:{json.dumps(value)}" for key, value in metadata.items()]
    flags = [word for override in overrides for word in ("--override-kv", override)]
    command = [gguf.tools.quantizer, *flags, exact, file, gguf.type.upper(), torch.get_num_threads()]
    if not _run(command, log := exact.with_suffix(".log")):
        raise InputError(f"llama.cpp cannot write this model as {gguf.type}. {failure(log)}")


def _run(command: list[Any], log: Path) -> bool:
    with log.open("wb") as output:
        status = subprocess.run(
            list(map(str, command)),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            env=os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONUTF8": "1"},
        ).returncode
    if status == -9:
        raise OSError("One of llama.cpp's tools was killed, most likely for want of memory.")
    return status == 0
