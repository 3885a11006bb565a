"""Open text however it was saved, and read plain text as rows."""

import codecs
import gzip
import io
import re
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import IO, Any

from trl_ext.data.files import limits
from trl_ext.data.files.hints import Hints
from trl_ext.errors import InputError

BLOCK = 2**20
MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]
BINARY = {
    b"PK\x03\x04": "a zip archive or an .xlsx file",
    b"PAR1": "a .parquet file",
    b"\xd0\xcf\x11\xe0": "an old .xls file",
}
# Western text has few accented letters in a row. Cyrillic, Greek and East Asian code pages have whole words of them.
NOT_WESTERN = re.compile(rb"[\x80-\xff]{5}|[\x81\x8d\x8f\x90\x9d]")
UTF8_CHARACTER = re.compile(rb"[\xc2\xc3][\x80-\xbf]|[\xe2-\xe9][\x80-\xbf]{2}|\xf0\x9f")


def format_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def open_text(path: Path, hints: Hints, newline: str | None = None) -> IO[str]:
    encoding = _encoding_of(path, hints)
    return io.TextIOWrapper(_open_bytes(path), encoding, newline=newline)


def lines_of(file: IO[str], path: Path) -> Iterator[str]:
    while line := file.readline(limits.ROW_SIZE + 1):
        if len(line) > limits.ROW_SIZE:
            raise limits.row_too_large(path)
        yield line


def read_text(path: Path, hints: Hints) -> Iterator[dict[str, str]]:
    unit = hints.sample_by or ("document" if format_of(path) == ".md" else "line")
    with open_text(path, hints) as file:
        if unit == "line":
            yield from ({"text": line.removesuffix("\n")} for line in lines_of(file, path) if line.strip())
            return
        for is_gap, lines in groupby(lines_of(file, path), lambda line: unit == "paragraph" and not line.strip()):
            if not is_gap:
                text = io.StringIO()
                for line in lines:
                    if text.tell() + len(line) > limits.ROW_SIZE:
                        raise limits.row_too_large(path)
                    text.write(line)
                yield {"text": text.getvalue().removesuffix("\n")}


def _open_bytes(path: Path) -> Any:
    with path.open("rb") as file:
        is_packed = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if is_packed else path.open("rb")


def _blocks(path: Path) -> Iterator[bytes]:
    with _open_bytes(path) as file:
        while block := file.read(BLOCK):
            limits.check_unpacked(path, file.tell())
            yield block


def _encoding_of(path: Path, hints: Hints) -> str:
    """Judged on the whole file, since its first accent may come late."""
    start = next(_blocks(path), b"")[:200]
    for signature, kind in BINARY.items():
        if start.startswith(signature):
            raise InputError(f"{path} is not text but {kind}. Give it the right extension, or export it as text.")
    encoding = next((name for mark, name in MARKS if start.startswith(mark)), "utf-8-sig")
    if encoding == "utf-8-sig" and start.count(0) > len(start) / 4:
        encoding = "utf-16-le" if start[1::2].count(0) > start[0::2].count(0) else "utf-16-be"
    decoder, lines = codecs.getincrementaldecoder(encoding)(), 1
    try:
        for block in _blocks(path):
            lines += decoder.decode(block).count("\n")
        decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        is_unmarked = encoding == "utf-8-sig" and not start.startswith(codecs.BOM_UTF8)
        if is_unmarked and not any(NOT_WESTERN.search(part) or UTF8_CHARACTER.search(part) for part in _blocks(path)):
            hints.warn(f"{path} is not UTF-8, so it is read as Windows-1252. If accents look wrong, save it as UTF-8.")
            return "cp1252"
        line = lines + error.object[: error.start].count(b"\n")
        raise InputError(
            f"{path} is damaged at line {line}, or in an encoding that cannot be told for sure. Save it as UTF-8."
        ) from None
    return encoding
