"""Errors that the user can fix, and the package's logger."""

import functools
import importlib
import logging
import os
import re
import shlex
import sys
from collections.abc import Iterable
from difflib import get_close_matches
from importlib import metadata
from types import ModuleType


class InputError(ValueError):
    """A fault in the user's data, options or files. The message names the cause and the fix."""


class DoesNotFit(InputError):
    """A run is refused because it needs more memory than there is."""


class RewardError(OSError):
    """A reward, a judge or an environment raised, or took too long. The input may be right."""


def did_you_mean(word: str, known: Iterable[str], prefix: str = "") -> str:
    """A sentence that suggests the closest known word, with a leading space, or nothing."""
    close = get_close_matches(word, list(known), n=1)
    return f" Did you mean `{prefix}{close[0]}`?" if close else ""


def printable(text: str) -> str:
    """Escape what would let quoted data move the cursor, set colours or reorder a line."""
    return re.sub("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]", lambda match: ascii(match[0])[1:-1], text)


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"This needs the `{module}` package, of the extra `{extra}`. Run: {install_command(extra)}"
        ) from error


def install_command(extra: str) -> str:
    """It names the extra's own packages, so it works wherever trl-ext came from: a checkout, a wheel or git."""
    try:
        lines = metadata.requires("trl-ext") or []
    except metadata.PackageNotFoundError:
        lines = []
    wanted = [line.partition(";")[0].strip() for line in lines if f'extra == "{extra}"' in line]
    return shlex.join(["pip", "install", *(wanted or [f".[{extra}]"])])


def is_main_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def _is_not_printed_by_root(record: logging.LogRecord) -> bool:
    """A script that calls `logging.basicConfig()` after importing us would otherwise see each line twice."""
    return not any(
        getattr(handler, "stream", None) in (sys.stderr, sys.stdout) and record.levelno >= handler.level
        for handler in logging.getLogger().handlers
    )


logger = logging.getLogger("trl_ext")
logger.addFilter(lambda _: is_main_process())  # all processes would log the same lines, so only rank 0 does
if not logging.getLogger().handlers:
    _handler = logging.StreamHandler()
    _handler.setFormatter(logging.Formatter("trl-ext: %(message)s"))
    _handler.addFilter(_is_not_printed_by_root)
    logger.addHandler(_handler)
logger.setLevel(logging.INFO)


@functools.cache
def warn_once(message: str) -> None:
    logger.warning(message)
