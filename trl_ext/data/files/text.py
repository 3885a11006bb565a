"""Open text however it was saved, and read plain text as rows."""

import gzip
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from typing import IO, Any

from trl_ext.data.files import limits
from trl_ext.data.files.hints import Hints
from trl_ext.errors import InputError

BLOCK = 2**20
SAMPLE = 2**16
# What editors and spreadsheets save. Among all that chardet knows, a short text finds too many that fit.
ENCODINGS = (
    *("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "mac-roman"),
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257", "cp874"),
    *("cp932", "cp949", "big5hkscs", "gb18030"),
)
BINARY = {
    b"PK\x03\x04": "a zip archive or an .xlsx file",
    b"PAR1": "a .parquet file",
    b"\xd0\xcf\x11\xe0": "an old .xls file",
}


def format_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


@contextmanager
def open_text(path: Path, hints: Hints, newline: str | None = None) -> Iterator[IO[str]]:
    encoding = hints.once(_encoding_of, path)
    try:
        with io.TextIOWrapper(_open_bytes(path), encoding, newline=newline) as file:
            yield file
    except UnicodeDecodeError:
        with io.TextIOWrapper(_open_bytes(path), encoding, errors="replace") as file:
            line = next((number for number, text in enumerate(lines_of(file, path), 1) if "\ufffd" in text), 1)
        raise InputError(
            f"{path} is damaged at line {line}, or is not in {encoding.removesuffix('-sig')}. "
            "Mend the line, or name the file's encoding with `--encoding`."
        ) from None


def check_encoding(encoding: str) -> None:
    try:
        "a".encode(encoding)
    except (LookupError, ValueError, TypeError):
        raise InputError(f"There is no encoding `{encoding}`. Give one such as cp1252, mac-roman or gbk.") from None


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


class _Unpacking(gzip.GzipFile):
    """A gzip reader that stops at a file that unpacks to an implausible size."""

    def read1(self, size: int = -1) -> bytes:
        limits.check_unpacked(Path(self.name), self.tell())
        return super().read1(size)

    def read(self, size: int | None = -1) -> bytes:
        if size is None or size < 0:
            return b"".join(iter(lambda: self.read1(BLOCK), b""))
        limits.check_unpacked(Path(self.name), self.tell())
        return super().read(size)


def _open_bytes(path: Path) -> Any:
    with path.open("rb") as file:
        is_packed = file.read(2) == b"\x1f\x8b"
    return _Unpacking(path) if is_packed else path.open("rb")


def _sample(path: Path) -> bytes:
    """Some lines that are not plain ASCII. Only those reveal an encoding, and they may be few and come late."""
    with _open_bytes(path) as file:
        start = file.read(SAMPLE)
        if kind := BINARY.get(start[:4]):
            raise InputError(f"{path} is not text but {kind}. Give it the right extension, or export it as text.")
        if b"\0" in start:  # UTF-16 and UTF-32 cannot be cut into lines as bytes
            return start
        file.seek(0)
        sample = b""
        while len(sample) < SAMPLE and (block := file.read(BLOCK) + file.readline(BLOCK)):
            if not block.isascii():
                sample += b"\n".join(line for line in block.splitlines() if not line.isascii()) + b"\n"
        return sample


def _encoding_of(path: Path, hints: Hints) -> str:
    sample = _sample(path)
    text = sample.decode(errors="replace")
    damage = text.count("\ufffd") - sample.count("\ufffd".encode())
    accents = len(text) - len(text.encode("ascii", "ignore")) - damage
    # Some code page fits any bytes, so UTF-8 with a damaged line must not be offered for a guess.
    if accents and accents >= damage and not (hints.encoding and damage):
        if hints.encoding and "utf8" not in re.sub("[-_]", "", hints.encoding.lower()):
            hints.warn(f"{path} is UTF-8, and is read as that. `encoding` is for the files that are not.")
        return "utf-8-sig"
    if hints.encoding or not sample:
        return hints.encoding or "utf-8-sig"
    import chardet

    found = chardet.detect(sample, max_bytes=len(sample), include_encodings=ENCODINGS, compat_names=False)
    encoding = found["encoding"] or "utf-8"
    if not encoding.startswith("utf-8"):
        accented = re.search(r"\w{0,20}[^\0-\x7f]\w{0,20}", sample.decode(encoding, "replace"))
        example = f", as in {accented[0]!r}" if accented else ""
        hints.warn(f"{path} is read as {encoding}{example}. If that is wrong, give `--encoding`.")
    return encoding
