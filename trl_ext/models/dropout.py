"""Switch dropout off for a while, wherever a model keeps its rate."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

RATE_NAMES = ("dropout", "pdrop", "layerdrop", "jitter_noise")


def dropout_rates(model: nn.Module) -> list[tuple[Any, str, float]]:
    """Each rate above zero: in a dropout layer, an attribute of a module, or a config that is read at run time."""
    holders = {
        id(holder): holder for module in model.modules() for holder in (module, getattr(module, "config", module))
    }
    return [
        (holder, name, value)
        for holder in holders.values()
        for name, value in vars(holder).items()
        if isinstance(value, float) and value > 0
        if any(part in name for part in RATE_NAMES) or (name == "p" and "Dropout" in type(holder).__name__)
    ]


@contextmanager
def switched_off(rates: list[tuple[Any, str, float]]) -> Iterator[None]:
    for holder, name, _ in rates:
        setattr(holder, name, 0.0)
    try:
        yield
    finally:
        for holder, name, value in rates:
            setattr(holder, name, value)
