"""List the public surface. `python -m tests.surface` writes it to surface.txt."""

import contextlib
import inspect
import io
import re
import tempfile
from collections import defaultdict
from dataclasses import MISSING, fields, is_dataclass
from importlib import import_module
from pathlib import Path

from transformers import TrainingArguments
from trl import ModelConfig

from trl_ext.cli import data
from trl_ext.cli.main import TOOLS, main
from trl_ext.methods import ALIASES, ALL_METHODS
from trl_ext.rewards.lookup import BUILT_IN
from trl_ext.server.app import create_app
from trl_ext.server.config import ServerConfig
from trl_ext.synthesis.stages import STAGES
from trl_ext.trainers.data_arguments import DataArguments

PINNED = Path(__file__).with_name("surface.txt")
PACKAGES = ("trl_ext", *(f"trl_ext.{name}" for name in ("data", "diffusion", "objectives", "rewards", "synthesis")))
# The methods that the docs name. Apart from those of `transformers.Trainer`, the others are private.
METHODS = {
    "BestOfN": ("__call__", "write"),
    "Learner": ("encode", "sample", "score", "forward_backward", "step", "save", "load", "save_model", "close"),
    "Job": ("write",),
    "PairedTrainer": ("pair_loss", "batch_loss"),
    "PPOTrainer": ("generate", "step"),
    "RFTTrainer": ("step",),
    "SFTTrainer": ("batch_loss",),
}


def _is_ours(value):
    return (getattr(value, "__module__", None) or "").startswith("trl_ext")


def _arguments(function):
    """Each with its place, if it can be given by that."""
    for place, it in enumerate(inspect.signature(function).parameters.values()):
        if it.kind not in (it.VAR_KEYWORD, it.VAR_POSITIONAL):
            default = "" if it.default is it.empty else f"={getattr(it.default, '__name__', None) or repr(it.default)}"
            yield f"argument {'*' if it.kind is it.KEYWORD_ONLY else place} {it.name}{default}"


def _options(config):
    """Those that are not transformers' own."""
    theirs = set(map(id, fields(TrainingArguments)))
    for it in fields(config):
        if id(it) not in theirs:
            default = it.default if it.default_factory is MISSING else it.default_factory()
            yield f"option {it.name}" + ("" if default is MISSING else f"={default!r}")


def _python(module):
    for name in module.__all__:
        value = getattr(module, name)
        yield f"in {module.__name__}", name
        if inspect.ismodule(value):
            yield from _python(value)
        elif isinstance(value, dict):
            yield from ((f"in {module.__name__}.{name}", key) for key in value)
        elif _is_ours(value) and not (inspect.isclass(value) and issubclass(value, Exception)):
            facts = _options(value) if is_dataclass(value) and name.endswith("Config") else _arguments(value)
            yield from ((fact, name) for fact in facts)
            for method in METHODS.get(name, ()):
                yield from ((fact, f"{name}.{method}") for fact in _arguments(getattr(value, method)))


def _flags(*command):
    with contextlib.redirect_stdout(text := io.StringIO()), contextlib.suppress(SystemExit):
        main([*command, "--help"])
    flags = set(re.findall(r"(?m)^(?:[│|] |  )--(\w+)", text.getvalue())) - {"help"}
    if command[0] in ("compare", "train"):  # these pass on the options of other libraries
        flags -= {it.name for cls in (TrainingArguments, ModelConfig) for it in fields(cls)}
    return [("command", "/".join(command)), *((f"flags of {' '.join(command)}", flag) for flag in flags)]


def surface():
    """Pairs of a fact and of what it holds for."""
    pairs = [pair for package in PACKAGES for pair in _python(import_module(package))]
    pairs += [("command", name) for name in (*ALL_METHODS, *ALIASES)]
    pairs += [(fact, "data-flags") for fact in _options(DataArguments)]
    pairs += [pair for tool in TOOLS for pair in _flags(tool)]
    pairs += [pair for command in data.COMMANDS for pair in _flags("data", command)]
    pairs += [("reward", name) for name in BUILT_IN] + [("stage", name) for name in STAGES]
    pairs += [(fact, f"stage/{name}") for name, stage in STAGES.items() for fact in _options(stage)]
    with tempfile.TemporaryDirectory() as folder:
        routes = create_app(ServerConfig(), Path(folder), "token").openapi()["paths"]
    return {*pairs, *((f"route {path}", method.upper()) for path, methods in routes.items() for method in methods)}


def pinned():
    lines = (line.rpartition(": ") for line in PINNED.read_text(encoding="utf-8").splitlines())
    return {(fact, name) for fact, _, names in lines for name in names.split()}


if __name__ == "__main__":
    names = defaultdict(list)
    for fact, name in sorted(surface()):
        names[fact].append(name)
    PINNED.write_text("".join(f"{fact}: {' '.join(own)}\n" for fact, own in names.items()), encoding="utf-8")
