"""Bounds far above real data, past which a file is refused instead of filling the memory."""

from pathlib import Path

from trl_ext.errors import InputError

ROW_SIZE = 2**26  # characters
NESTING = 100
# Text packs about 4 to 1, and the most repetitive real data about 50 to 1.
UNPACKED_RATIO = 200
ALWAYS_UNPACKED = 2**28
# A workbook's XML packs about 10 to 1, and takes far longer to parse than text.
XML_RATIO = 100
XML_ALWAYS_UNPACKED = 2**21
COLUMNS = 2000  # of a sheet
EMPTY_CELLS = 100_000  # with no filled row between them


def check_unpacked(path: Path, size: int) -> None:
    if size > ALWAYS_UNPACKED:
        _check_ratio(path, size, UNPACKED_RATIO)


def check_unpacked_xml(path: Path, size: int) -> None:
    if size > XML_ALWAYS_UNPACKED:
        _check_ratio(path, size, XML_RATIO)


def _check_ratio(path: Path, size: int, ratio: int) -> None:
    if size > ratio * path.stat().st_size:
        raise InputError(f"{path} unpacks to over {ratio} times its size. If that is right, save it as plain text.")


def row_too_large(path: Path) -> InputError:
    return InputError(f"{path} has a row of over {ROW_SIZE:,} characters, or one that never ends. Split or mend it.")
