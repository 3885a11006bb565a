"""Write the output of data commands without overwriting the user's input or other files."""

import filecmp
import glob
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trl_ext.errors import InputError


def check_apart(output: Path, source: str) -> None:
    """Refuse an `output` that `source` reads, or would read once the output exists."""
    given = Path(source).expanduser()
    if given.is_dir():
        is_read = any(path.resolve().is_relative_to(given.resolve()) for path in (output, output.parent))
    elif given.exists():
        is_read = output.exists() and output.samefile(given)
    else:
        pattern, path = given.resolve(), output.resolve()
        matches = glob.iglob(str(given), recursive=True)  # noqa: PTH207 (`Path.glob` takes no absolute pattern)
        is_read = path.match(str(pattern)) or any(Path(match).resolve() == path for match in matches)
        if "**" in pattern.parts:  # `Path.match` treats `**` as a single folder
            is_read |= path.match(pattern.name) and Path(*pattern.parts[: pattern.parts.index("**")]) in path.parents
    if is_read:
        raise InputError(f"{output} would overwrite {source}, or be read as part of it. Give an `--output` outside it.")


@contextmanager
def drafted(folder: Path, overwrite: bool) -> Iterator[Path]:
    """Yield a temporary folder whose files then all move into `folder`.

    None moves if one would replace a file with other content, unless `overwrite` is set.
    """
    try:
        folder.mkdir(parents=True, exist_ok=True)
        temporary = tempfile.TemporaryDirectory(dir=folder, prefix=".partial-")
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}.") from error
    with temporary as name:
        yield Path(name)
        moves = {draft: folder / draft.name for draft in sorted(Path(name).iterdir())}
        for draft, path in moves.items():
            if path.is_dir():
                raise InputError(f"{path} is a folder. Give another `--output`.")
            if path.exists() and not overwrite and not filecmp.cmp(draft, path, shallow=False):
                raise InputError(f"{path} exists, and holds something else. Give another `--output`, or `--overwrite`.")
        for draft, path in moves.items():
            draft.replace(path)
