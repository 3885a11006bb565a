from dataclasses import dataclass, field

from trl_ext.errors import logger


@dataclass(frozen=True)
class Hints:
    """What a reader is told beside the path."""

    column_names: frozenset[str]  # normalised; a table's header is the row that has them
    sheet: str | None = None
    sample_by: str | None = None
    _said: set[str] = field(default_factory=set)

    def warn(self, message: str) -> None:
        """Once, though a file is read several times."""
        if message not in self._said:
            self._said.add(message)
            logger.warning(message)
