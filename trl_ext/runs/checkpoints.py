"""Tell whole checkpoints from half-written ones, and find the one to resume from."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

from trl_ext.errors import InputError, logger
from trl_ext.runs.files import write_whole

FORMAT_VERSION = 1
SEAL = "trl_ext_state.json"


def seal(checkpoint: Path, state: dict[str, Any]) -> None:
    """Written last, so that a checkpoint with this file is whole."""
    files = [file for file in checkpoint.rglob("*") if file.is_file() and file.name not in (SEAL, "README.md")]
    sizes = {file.relative_to(checkpoint).as_posix(): file.stat().st_size for file in files}
    write_whole(checkpoint / SEAL, json.dumps({"format_version": FORMAT_VERSION, "files": sizes, **state}, indent=2))


def unseal(checkpoint: Path) -> None:
    (checkpoint / SEAL).unlink(missing_ok=True)


def read_state(checkpoint: Path) -> dict[str, Any]:
    if not checkpoint.is_dir():
        raise InputError(f"There is no checkpoint at {checkpoint}.")
    try:
        state = json.loads((checkpoint / SEAL).read_bytes())
    except (OSError, ValueError):
        raise InputError(
            f"{checkpoint} has no readable {SEAL}: it is half-written, or no trl-ext checkpoint. Use an earlier one."
        ) from None
    if state["format_version"] > FORMAT_VERSION:
        raise InputError(f"{checkpoint} was written by a newer trl-ext. Upgrade to resume it.")
    for name, size in state["files"].items():
        if not (checkpoint / name).is_file() or (checkpoint / name).stat().st_size != size:
            raise InputError(f"In {checkpoint}, {name} is missing or has changed. Use an earlier checkpoint.")
    return state


def find(request: str | Path | bool | None, run: Path) -> Path | None:
    """The checkpoint that `resume_from_checkpoint` means: a path, or `True` for the newest whole one."""
    if not request or str(request).lower() == "false":
        return None
    if str(request).lower() != "true":
        return Path(str(request))
    for checkpoint in reversed(_in_order(run)):
        try:
            read_state(checkpoint)
        except InputError as error:
            logger.warning(str(error))
        else:
            return checkpoint
    raise InputError(f"There is no whole checkpoint in {run} to resume from.")


def refuse_if_any(run: Path) -> None:
    """A new run would overwrite them, and a later resume could not tell its checkpoints from theirs."""
    if found := _in_order(run):
        raise InputError(
            f"{run} holds {found[-1].name} of an earlier run. "
            "Set `resume_from_checkpoint` to go on with it, or choose another `output_dir`."
        )


def rotate(newest: Path, limit: int | None, best: str | None) -> None:
    """Delete the oldest checkpoints, now that `newest` is whole."""
    if not limit or limit < 0:
        return
    checkpoints = _in_order(newest.parent)
    spare = [path for path in checkpoints if path.name not in (newest.name, Path(best or "").name)]
    for checkpoint in spare[: max(0, len(checkpoints) - limit)]:
        unseal(checkpoint)
        shutil.rmtree(checkpoint, ignore_errors=True)


def _in_order(run: Path) -> list[Path]:
    found = [path for path in run.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    return sorted(found, key=lambda path: int(path.name.partition("-")[2]))
