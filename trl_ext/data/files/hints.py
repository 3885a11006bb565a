from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from trl_ext.errors import logger

T = TypeVar("T")


@dataclass(frozen=True)
class Hints:
    """What a reader is told beside the path."""

    column_names: frozenset[str]  # normalised; a table's header is the row that has them
    sheet: str | None = None
    sample_by: str | None = None
    encoding: str | None = None
    split: str = "train"  # what the file was chosen for, in case a sheet has that name too
    _said: set[str] = field(default_factory=set)
    _found: dict[Any, Any] = field(default_factory=dict)

    def warn(self, message: str) -> None:
        """Once, though a file is read several times."""
        if message not in self._said:
            self._said.add(message)
            logger.warning(message)

    def once(self, find: Callable[[Path, "Hints"], T], path: Path) -> T:
        """What may take a pass over a file is found again only if the file has changed."""
        status = path.stat()
        key = (find, path, status.st_size, status.st_mtime_ns)
        if key not in self._found:
            self._found[key] = find(path, self)
        return self._found[key]
