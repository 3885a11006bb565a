"""Dataclass fields that double as command-line flags."""

from dataclasses import field
from typing import Any


def option(default: Any, help: str) -> Any:
    if isinstance(default, list):
        return field(default_factory=default.copy, metadata={"help": help})
    return field(default=default, metadata={"help": help})


def required(help: str) -> Any:
    return field(metadata={"help": help}, kw_only=True)


def refused(default: Any, advice: str = "") -> Any:
    """An option of TRL or transformers that is not supported. It exists in order to be refused by name."""
    return field(default=default, metadata={"help": f"Not supported. {advice}".strip(), "refused": True})


def needless(default: Any, reason: str) -> Any:
    """An option that is accepted, and that has nothing left to do here. Setting it says so."""
    return field(default=default, metadata={"help": f"Has no effect: {reason}.", "needless": True})
