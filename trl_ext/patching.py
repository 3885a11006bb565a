"""Set an attribute temporarily."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_ABSENT = object()


@contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute of this one object. A method or a submodule of that name is hidden, and stays registered."""
    attributes = vars(owner)
    earlier = attributes.get(name, _ABSENT)
    attributes[name] = value
    try:
        yield
    finally:
        if earlier is _ABSENT:
            del attributes[name]
        else:
            attributes[name] = earlier
