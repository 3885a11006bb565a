"""Find llama.cpp's converter and programs."""

import os
import re
import shutil
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Self

from trl_ext.errors import InputError

# The types that need no importance matrix.
TYPES = (
    *("f32", "f16", "bf16"),
    *("q8_0", "q6_k", "q5_k_m", "q5_k_s", "q5_1", "q5_0", "q4_k_m", "q4_k_s", "q4_1", "q4_0", "iq4_nl", "iq4_xs"),
    *("q3_k_l", "q3_k_m", "q3_k_s", "q2_k"),
)
DEFAULT_TYPE = "f16"
TOOLS = ("convert_hf_to_gguf.py", "llama-quantize", "llama-server")
PACKAGES = ("gguf", "sentencepiece")  # which the converter imports
# conda-forge's later builds leave the converter out.
INSTALL = "conda install -c conda-forge llama.cpp=8646"


@dataclass(frozen=True)
class LlamaCpp:
    converter: Path
    quantizer: Path
    server: Path

    @classmethod
    def find(cls, folder: str | None = None) -> Self:
        found = locate(folder)
        if missing := [name for name in TOOLS if name not in found]:
            where = f"in {folder}" if folder else "on PATH"
            raise InputError(
                f"A GGUF export needs llama.cpp's {', '.join(missing)}, not found {where}. "
                f"Run `{INSTALL}`, or build a checkout of llama.cpp and name its folder with `--llama_cpp`."
            )
        for package in PACKAGES:
            if find_spec(package) is None:  # not imported, so that a form can ask this
                raise InputError(
                    f"A GGUF export needs the `{package}` package. In the trl-ext checkout, run: pip install '.[gguf]'"
                )
        return cls(*found.values())


@dataclass(frozen=True)
class Gguf:
    """The GGUF file to write: its type, which is one of `TYPES`, and the tools that write it."""

    type: str
    tools: LlamaCpp


def locate(folder: str | None = None) -> dict[str, Path]:
    """Those of the tools that are on PATH, or in `folder`: a conda environment, or a checkout that has been built."""
    places = [str(Path(folder or "", part).expanduser()) for part in ("", "bin", "build/bin")]
    path = os.pathsep.join(places) if folder else None
    # The converter need not be executable, since our own Python runs it.
    found = {name: shutil.which(name, os.R_OK if name.endswith(".py") else os.X_OK, path) for name in TOOLS}
    return {name: Path(file).absolute() for name, file in found.items() if file}


def failure(log: Path) -> str:
    """The last errors in the log of one of the tools, or else its last line."""
    lines = log.read_text("utf-8", "replace").strip().splitlines()
    errors = [line.strip() for line in lines if re.search(r"(?i)error\b|failed", line) and not line.startswith(" ")]
    return "It says: " + " ".join(errors[-3:] or lines[-1:])
