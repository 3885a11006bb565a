"""`trl-ext COMMAND ...`. A command's module is imported only when it is run, so that help is instant."""

import io
import sys
from importlib import import_module

from trl_ext import __version__
from trl_ext.cli.exits import clean_exit, stopping_on_sigterm
from trl_ext.cli.launching import launch, take_launcher_flags
from trl_ext.errors import InputError, did_you_mean
from trl_ext.methods import ALIASES, ALL_METHODS

# The commands that are not training methods. Each is a module of this package, with a function `main`.
TOOLS = {
    "methods": "List all training methods. Each is a command like those three.",
    "train": "Choose a method and its settings for a task or a file, and train",
    "data": "Convert, check, show or prepare training data",
    "synth": "Make training data from documents, examples or a task",
    "eval": "Measure a model on held-out data and benchmarks",
    "compare": "Train with several methods, and rank them",
    "report": "Write a run's page, or a bug report",
    "chat": "Talk to a model or an adapter",
    "export": "Merge a run's adapter or shards into one plain model, or a GGUF file",
    "serve": "Run a job queue with an API and a web page",
    "plan": "Write the settings that fit a model into the memory at hand",
    "onboard": "Try whether models train, and mend what can be",
    "doctor": "Check this installation",
}
OTHER_MODULES = {"serve": "trl_ext.server.command"}  # the server runs commands, so it is a layer above the CLI
COMMANDS = {
    "sft": "Supervised fine-tuning on text, completions or conversations",
    "dpo": "Direct preference optimisation on chosen and rejected answers",
    "grpo": "Reinforcement learning from rewards on the model's own answers",
    **TOOLS,
}


def main(argv: list[str] | None = None) -> None:
    command, *flags = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")  # a pipe on Windows is not UTF-8
    with clean_exit():
        if command in ("-h", "--help"):
            print(_help())
        elif command == "--version":
            print(__version__)
        elif command in TOOLS:
            with stopping_on_sigterm():
                import_module(OTHER_MODULES.get(command, f"trl_ext.cli.{command}")).main(flags)
        elif (method := ALIASES.get(command, command.replace("-", "_"))) in ALL_METHODS:
            _train(method, flags)
        else:
            hint = did_you_mean(command, COMMANDS | ALL_METHODS)
            raise InputError(f"There is no command `{command}`.{hint} See `trl-ext --help`.")


def _train(method: str, flags: list[str]) -> None:
    for_launcher, flags = take_launcher_flags(flags)
    if for_launcher:
        launch(for_launcher, [method, *flags])
        return
    from trl_ext.cli.training import train

    train(method, flags)


def _help() -> str:
    commands = "\n".join(f"  {name:<10}{summary}" for name, summary in COMMANDS.items())
    return (
        "usage: trl-ext COMMAND [OPTIONS]\n\nPost-train language models.\n\n"
        f"commands:\n{commands}\n\n`trl-ext COMMAND --help` lists a command's options."
    )
