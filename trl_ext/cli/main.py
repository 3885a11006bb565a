"""`trl-ext COMMAND ...`. A command's module is imported only when it is run, so that help is instant."""

import sys

from trl_ext import __version__
from trl_ext.cli.exits import clean_exit
from trl_ext.errors import InputError, did_you_mean
from trl_ext.methods import METHODS


def main(argv: list[str] | None = None) -> None:
    command, *flags = (sys.argv[1:] if argv is None else argv) or ["--help"]
    with clean_exit():
        if command in ("-h", "--help"):
            print(_help())
        elif command == "--version":
            print(__version__)
        elif command in METHODS:
            from trl_ext.cli.train import train

            train(command, flags)
        else:
            raise InputError(f"There is no command `{command}`.{did_you_mean(command, METHODS)} See `trl-ext --help`.")


def _help() -> str:
    commands = "\n".join(f"  {name:<10}{method.summary}" for name, method in METHODS.items())
    return (
        "usage: trl-ext COMMAND [OPTIONS]\n\nPost-train language models.\n\n"
        f"commands:\n{commands}\n\n`trl-ext COMMAND --help` lists a command's options."
    )
