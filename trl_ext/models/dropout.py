"""Switch dropout off for a while, wherever a model keeps its rate."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

RATE_NAMES = ("dropout", "pdrop", "layerdrop", "jitter_noise")


def dropout_rates(model: nn.Module, with_adapters: bool = True) -> list[tuple[Any, str, float]]:
    """Each rate above zero: in a dropout layer, an attribute of a module, or a config that is read at run time."""
    modules = [
        module for path, module in model.named_modules() if with_adapters or not _belongs_to_adapter(path, module)
    ]
    holders = {id(holder): holder for module in modules for holder in (module, getattr(module, "config", module))}
    return [
        (holder, name, value)
        for holder in holders.values()
        for name, value in vars(holder).items()
        if isinstance(value, float) and value > 0
        if any(part in name for part in RATE_NAMES) or (name == "p" and "Dropout" in type(holder).__name__)
    ]


def _belongs_to_adapter(path: str, module: nn.Module) -> bool:
    """PEFT keeps a dropout layer for each adapter in a dict, such as `lora_dropout`, and some rates on its layers."""
    return type(module).__module__.startswith("peft.") or bool(re.search(r"\.[a-z]+_dropout\.\w+$", path))


@contextmanager
def switched_off(rates: list[tuple[Any, str, float]]) -> Iterator[None]:
    for holder, name, _ in rates:
        setattr(holder, name, 0.0)
    try:
        yield
    finally:
        for holder, name, value in rates:
            setattr(holder, name, value)
