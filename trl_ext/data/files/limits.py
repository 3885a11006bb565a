"""Bounds far above real data, past which a file is refused instead of filling the memory."""

from pathlib import Path

from trl_ext.errors import InputError

ROW_SIZE = 2**26  # characters
NESTING = 100
# Text packs about 4 to 1, and the most repetitive real data about 50 to 1.
UNPACKED_RATIO = 200
ALWAYS_UNPACKED = 2**28


def check_unpacked(path: Path, size: int) -> None:
    if size > ALWAYS_UNPACKED and size > UNPACKED_RATIO * path.stat().st_size:
        raise InputError(
            f"{path} unpacks to over {UNPACKED_RATIO} times its size. If that is right, save it as plain JSONL."
        )


def row_too_large(path: Path) -> InputError:
    return InputError(f"{path} has a row of over {ROW_SIZE:,} characters, or one that never ends. Split or mend it.")
