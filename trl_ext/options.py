"""Dataclass fields that double as command-line flags."""

from collections.abc import Callable
from dataclasses import Field, field, fields
from typing import Any

from trl_ext.errors import InputError

Check = tuple[Callable[[Any], bool], str]  # a test, and the words for what passes it

POSITIVE: Check = (lambda value: value > 0, "positive")
NOT_NEGATIVE: Check = (lambda value: value >= 0, "zero or more")
SHARE: Check = (lambda value: 0 <= value <= 1, "from 0 to 1")
BELOW_ONE: Check = (lambda value: 0 <= value < 1, "at least 0 and below 1")
BELOW_HALF: Check = (lambda value: 0 <= value < 0.5, "at least 0 and below 0.5")


class Default(float):
    """A number that the user did not give, so that another option may change it."""


class Help(str):
    """An option's help, and its rules. `HfArgumentParser` would hand any other metadata to argparse."""

    check: Check | None = None
    is_refused = is_needless = may_change = False
    reason = ""  # why it is refused or needless

    @classmethod
    def of(cls, item: Field[Any]) -> "Help":
        text = item.metadata.get("help", "")
        return text if isinstance(text, cls) else cls(text)

    @property
    def is_idle(self) -> bool:
        return self.is_refused or self.is_needless


def _described(text: str, **rules: Any) -> dict[str, Help]:
    described = Help(text)
    vars(described).update(rules)
    return {"help": described}


def one_of(*choices: str) -> Check:
    return (lambda value: value in choices, f"one of {', '.join(choices)}")


def option(default: Any, help: str, check: Check | None = None, *, may_change: bool = False) -> Any:
    """A config refuses a value other than `None` that fails `check`.

    A resumed run must keep the option's value, unless it `may_change` because training does not depend on it.
    """
    metadata = _described(help, check=check, may_change=may_change)
    if isinstance(default, list | dict):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


def preset(config: Any, name: str, default: Any) -> Any:
    """An option of `config`, with another default."""
    (inherited,) = (item for item in fields(config) if item.name == name)
    return field(default=default, metadata=inherited.metadata)


def required(help: str) -> Any:
    return field(metadata={"help": help}, kw_only=True)


def refused(default: Any, advice: str = "") -> Any:
    """An option of TRL or transformers that is not supported. It exists in order to be refused by name."""
    metadata = _described(f"Not supported. {advice}".strip(), is_refused=True, reason=advice)
    return field(default=default, metadata=metadata)


def needless(default: Any, reason: str) -> Any:
    """An option that is accepted, and that has nothing left to do here. Setting it says so."""
    return field(default=default, metadata=_described(f"Has no effect: {reason}.", is_needless=True, reason=reason))


def check_options(config: Any, declared_in: type | None = None) -> None:
    """Refuse the values of a dataclass that fail their `check`. `declared_in` limits this to one base's fields."""
    for item in fields(declared_in or config):
        value, check = getattr(config, item.name), Help.of(item).check
        if check and value is not None and not check[0](value):
            raise InputError(f"`{item.name}` must be {check[1]}, not {value!r}.")


def refuse_idle(config: Any, is_idle: bool, reason: str, *names: str) -> None:
    """Refuse these options if they are set where the others leave them nothing to do."""
    for name in names:
        value = getattr(config, name)
        if is_idle and value != getattr(type(config), name) and not isinstance(value, Default):
            raise InputError(f"`{name}` {reason}.")


def take(cls: Any, values: dict[str, Any]) -> dict[str, Any]:
    """Those of `values` that are fields of a dataclass."""
    return {item.name: values[item.name] for item in fields(cls) if item.name in values}
