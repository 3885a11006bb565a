"""Tell whole checkpoints from half-written ones, and find the one to resume from."""

import json
import os
import re
import shutil
import zipfile
from pathlib import Path
from typing import Any

from trl_ext.checksums import checksums, first_changed
from trl_ext.errors import InputError, logger
from trl_ext.runs.files import write_whole

FORMAT_VERSION = 2
SEAL = "trl_ext_state.json"
# The seal leaves these out. Users are told to edit or delete the last two.
UNSEALED = (SEAL, "README.md", "adapter_config.json", "trl_ext_outputs.json")


class _TooNew(InputError):
    """The checkpoint has a newer format. `find` must not skip it: resuming an earlier one would overwrite it."""


def seal(checkpoint: Path, state: dict[str, Any]) -> None:
    """Record the size and checksum of each file, and `state`.

    The seal is written last, so it marks a whole checkpoint.
    """
    files = [file for file in checkpoint.rglob("*") if file.is_file() and file.name not in UNSEALED]
    # Sync the files first. Otherwise a power cut could leave the seal on the disk without them.
    for file in files:
        with file.open("r+b") as opened:
            os.fsync(opened.fileno())
    sizes = {file.relative_to(checkpoint).as_posix(): file.stat().st_size for file in files}
    header = {"format_version": FORMAT_VERSION, "files": sizes, "checksums": checksums(checkpoint, files)}
    write_whole(checkpoint / SEAL, json.dumps(header | state, indent=2))


def unseal(checkpoint: Path) -> None:
    (checkpoint / SEAL).unlink(missing_ok=True)


def read_state(checkpoint: Path) -> dict[str, Any]:
    """The contents of the seal, after a quick check that each file is there and has its recorded size."""
    if not checkpoint.is_dir():
        raise InputError(f"There is no checkpoint at {checkpoint}.")
    try:
        state = json.loads((checkpoint / SEAL).read_bytes())
    except (OSError, ValueError):
        raise InputError(
            f"{checkpoint} has no readable {SEAL}: it is half-written, or no trl-ext checkpoint. Use an earlier one."
        ) from None
    if state["format_version"] > FORMAT_VERSION:
        raise _TooNew(f"{checkpoint} was written by a newer trl-ext. Upgrade to resume it.")
    for name, size in state["files"].items():
        if not (checkpoint / name).is_file() or (checkpoint / name).stat().st_size != size:
            raise InputError(f"In {checkpoint}, {name} is missing or has changed. Use an earlier checkpoint.")
    return state


def verify(checkpoint: Path) -> None:
    """Check every file against its checksum. Unlike `read_state`, this reads the whole checkpoint."""
    state = read_state(checkpoint)
    if "checksums" in state:
        name = first_changed(checkpoint, state["checksums"])
    else:  # format 1 recorded no checksums, but torch's files are zip archives, which have their own
        name = next((name for name in state["files"] if name.endswith(".pt") and _is_bad_zip(checkpoint / name)), None)
    if name:
        raise InputError(f"In {checkpoint}, {name} is damaged. Use an earlier checkpoint.")


def _is_bad_zip(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is not None
    except zipfile.BadZipFile:
        return True


def find(request: str | Path | bool | None, run: Path) -> Path | None:
    """What `resume_from_checkpoint` means: a path, `True` for the newest whole one, or "auto" for that or none."""
    if not request or str(request).lower() == "false":
        return None
    if str(request).lower() not in ("true", "auto"):
        verify(Path(str(request)))
        return Path(str(request))
    for checkpoint in reversed(in_order(run)):
        try:
            verify(checkpoint)
        except _TooNew:
            raise
        except InputError as error:
            logger.warning(str(error))
        else:
            return checkpoint
    if str(request).lower() == "auto":
        return None
    raise InputError(f"There is no whole checkpoint in {run} to resume from.")


def discard(checkpoint: Path) -> None:
    unseal(checkpoint)
    shutil.rmtree(checkpoint, ignore_errors=True)


def rotate(newest: Path, limit: int | None, best: str | None) -> None:
    """Delete the oldest checkpoints, now that `newest` is whole."""
    if not limit or limit < 0:
        return
    checkpoints = [
        path for path in in_order(newest.parent) if (path / SEAL).exists() or step_of(path) < step_of(newest)
    ]
    deletable = [path for path in checkpoints if path.name not in (newest.name, Path(best or "").name)]
    for checkpoint in deletable[: max(0, len(checkpoints) - limit)]:
        discard(checkpoint)


def in_order(run: Path) -> list[Path]:
    found = [path for path in run.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    return sorted(found, key=step_of)


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.partition("-")[2])
