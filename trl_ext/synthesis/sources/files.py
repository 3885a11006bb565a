"""Go through a user's files, naming those that cannot be read."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TypeVar

from trl_ext.data.folders import in_natural_order
from trl_ext.errors import InputError, did_you_mean
from trl_ext.synthesis.config import SynthConfig
from trl_ext.synthesis.progress import Notes

T = TypeVar("T")


class Unreadable(Exception):
    pass


def read_all(
    names: list[str], readers: Mapping[str, Callable[[Path, Notes], Iterator[T]]], notes: Notes, config: SynthConfig
) -> list[T]:
    """Read the named files and folders. `readers` maps a file extension to its reader."""
    found: list[T] = []
    excluded = [Path(name).expanduser().resolve() for name in (config.output_dir, config.eval_file) if name]
    for path in dict.fromkeys(file for name in names for file in _files(Path(name).expanduser(), excluded)):
        try:
            if path.suffix.lower() not in readers:
                raise Unreadable(f"only {', '.join(readers)} files are read")
            found += list(readers[path.suffix.lower()](path, notes))
        except Exception as error:  # each parser has its own errors, and a damaged file may raise any
            if isinstance(error.__cause__, ImportError):
                raise
            cause = str(error) if isinstance(error, Unreadable | InputError) else f"it is damaged ({error})"
            notes.add(f"Left out {path}: {cause.rstrip('.')}.")
    return found


def _files(path: Path, excluded: list[Path]) -> list[Path]:
    if path.is_file():
        return [path]
    if not path.is_dir():
        hint = did_you_mean(path.name, (near.name for near in path.parent.glob("*")))
        raise InputError(f"There is no file or folder {path}.{hint}")
    visible = (entry for entry in path.rglob("*") if not any(part[0] in ".~" for part in entry.relative_to(path).parts))
    if path.resolve() in excluded:
        raise InputError(f"{path} is a source, so it cannot also be `output_dir` or `eval_file`.")
    inside = [other for other in excluded if other.is_relative_to(path.resolve())]
    return in_natural_order(
        [entry for entry in visible if entry.is_file() and not any(map(entry.resolve().is_relative_to, inside))]
    )
