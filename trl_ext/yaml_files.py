"""Read YAML within limits, past which a parser would overflow its stack or fill the memory."""

from pathlib import Path
from typing import Any

import yaml

from trl_ext.errors import InputError

SIZE = 2**20  # bytes
NESTING = 100
VALUES = 100_000  # with each alias counted as all that it stands for


class _Loader(yaml.SafeLoader):
    def __init__(self, stream: Any) -> None:
        super().__init__(stream)
        self._depth = 0
        self._extents: dict[yaml.Node, tuple[int, int]] = {}  # a finished node's number of values, and its levels

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self._depth > NESTING:
            raise ValueError(f"it is nested over {NESTING} levels deep")
        is_alias = self.check_event(yaml.AliasEvent)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        if not is_alias:
            self._measure(node)
        elif node not in self._extents:
            raise ValueError("a value contains itself")
        return node

    def _measure(self, node: Any) -> None:
        children = [] if isinstance(node, yaml.ScalarNode) else node.value
        if isinstance(node, yaml.MappingNode):
            _check_keys([key for key, _ in children])
            children = [value for _, value in children]
        values = 1 + sum(self._extents[child][0] for child in children)
        levels = 1 + max((self._extents[child][1] for child in children), default=-1)
        if values > VALUES or len(self._extents) > VALUES:
            raise ValueError(f"it holds over {VALUES:,} values")
        if levels > NESTING:
            raise ValueError(f"it is nested over {NESTING} levels deep")
        self._extents[node] = values, levels


def _check_keys(keys: list[Any]) -> None:
    """Refuse a repeated key, of which PyYAML would silently keep the last value."""
    seen = set()
    for key in keys:
        if isinstance(key, yaml.ScalarNode) and key.value != "<<":
            if key.value in seen:
                raise ValueError(f"line {key.start_mark.line + 1} gives `{key.value}` a second time; keep one")
            seen.add(key.value)


def parse_yaml(text: str | bytes, name: str | Path) -> Any:
    if len(text) > SIZE:
        raise InputError(f"Cannot read {name}: it is over {SIZE // 2**20} MiB, which is too large for settings.")
    try:
        return yaml.load(text, _Loader)
    except yaml.reader.ReaderError as error:
        raise InputError(
            f"Cannot read {name}: {error.reason} at position {error.position}. Save it as UTF-8."
        ) from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{name}{line}: it is not valid YAML ({error.problem}).") from None
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:  # a bad date or tag raises those too
        raise InputError(f"Cannot read {name}: {error}".rstrip(".") + ".") from None


def read_yaml(path: str | Path) -> Any:
    try:
        with Path(path).expanduser().open("rb") as file:
            return parse_yaml(file.read(SIZE + 1), path)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
