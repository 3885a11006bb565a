"""Load a user's function by name."""

import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trl_ext.errors import InputError, did_you_mean


def names_function(name: str) -> bool:
    return ".py:" in name or name.endswith(".py")


def load_function(name: str) -> Callable[..., Any]:
    """`name` is `file.py:function`."""
    path, _, function = name.rpartition(":")
    module_name = f"trl_ext_user_{Path(path).stem}"
    spec = importlib.util.spec_from_file_location(module_name, path) if Path(path).is_file() else None
    if spec is None or spec.loader is None:
        raise InputError(f"`{name}` must be file.py:function, with a file that exists.")
    module = sys.modules[module_name] = importlib.util.module_from_spec(spec)  # dataclasses look it up there
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise InputError(f"{path} fails to load: {type(error).__name__}: {error}") from error
    if not callable(getattr(module, function, None)):
        raise InputError(f"{path} has no function `{function}`.{did_you_mean(function, vars(module))}")
    return getattr(module, function)
