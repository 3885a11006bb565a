"""Read and write the JSON files in which runs keep their records."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trl_ext.atomic_files import replacing
from trl_ext.errors import InputError


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON, in which a number that is not finite becomes null."""
    return json.dumps(_finite(value), indent=indent, default=str)


def as_code(text: str) -> str:
    """As a code span on one line, in which neither Markdown nor HTML has any effect."""
    return "`" + " ".join(text.replace("`", "'").encode(errors="replace").decode().split()) + "`"


def write_whole(path: Path, text: str) -> None:
    """A reader sees the old file or the new one, never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_versioned(path: Path, version: int, values: dict[str, Any]) -> None:
    write_whole(path, to_json({"format_version": version, **values}, indent=2) + "\n")


def read_versioned(path: Path, newest: int) -> dict[str, Any]:
    """The values that `write_versioned` stored, or `{}` if there is no such file.

    A format after `newest` is refused.
    """
    try:
        values = json.loads(path.read_bytes())
        is_known = values["format_version"] <= newest
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (ValueError, LookupError, TypeError):
        raise InputError(f"{path} is damaged, or was not written by trl-ext.") from None
    if not is_known:
        raise InputError(f"{path} was written by a newer trl-ext. Upgrade to read it.")
    return values


def read_lines(path: Path) -> Iterator[Any]:
    """The whole lines of a JSONL file that may be missing, or still growing."""
    if path.exists():
        with path.open("rb") as file:
            for number, line in enumerate(file, 1):
                try:
                    if line.endswith(b"\n"):
                        yield json.loads(line)
                except ValueError:
                    raise InputError(f"{path} is damaged at line {number}.") from None


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
