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
    _warned: set[str] = field(default_factory=set)
    _found: dict[Any, Any] = field(default_factory=dict)

    def warn(self, message: str) -> None:
        """Log each warning once, although a file is read several times."""
        if message not in self._warned:
            self._warned.add(message)
            logger.warning(message)

    def once(self, find: Callable[[Path, "Hints"], T], path: Path) -> T:
        """Cache `find(path, self)`, which may take a pass over the file, until the file changes."""
        status = path.stat()
        key = (find, path, status.st_size, status.st_mtime_ns)
        if key not in self._found:
            self._found[key] = find(path, self)
        return self._found[key]
