"""TRL's parser, for scripts that declare an option which a config here has too."""

from collections.abc import Iterable
from dataclasses import field, fields, make_dataclass
from typing import Any

import trl

from trl_ext.trainers.run_config import RunConfig


class TrlParser(trl.TrlParser):
    """TRL's `TrlParser`. Where a script's own dataclass and a config have the same option, the script gets it."""

    def __init__(self, dataclass_types: Any = None, **options: Any) -> None:
        classes = list(dataclass_types or ()) if isinstance(dataclass_types, Iterable | None) else [dataclass_types]
        script_options = {item.name for cls in classes if not issubclass(cls, RunConfig) for item in fields(cls)}
        super().__init__(
            [_without(cls, script_options) if issubclass(cls, RunConfig) else cls for cls in classes], **options
        )


def _without(config_class: type, names: set[str]) -> type:
    """A class that has no flags of these names, and that makes a `config_class` when it is called."""
    hidden = [(item.name, Any, field(default=None, init=False)) for item in fields(config_class) if item.name in names]
    namespace = {"__new__": lambda _, **values: config_class(**values)}
    return make_dataclass(config_class.__name__, hidden, bases=(config_class,), namespace=namespace)
