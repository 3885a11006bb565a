"""The many ways in which a cell can give an image or a clip."""

import base64
import os
import time
import unicodedata
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib import request

import xxhash

from trl_ext.cache import cache_folder
from trl_ext.cache_limit import mark_used
from trl_ext.data.problems import RowError, describe
from trl_ext.media import intake
from trl_ext.media.decoding import MediaError
from trl_ext.media.item import MediaItem

ROOT_VARIABLE = "TRL_EXT_MEDIA_ROOT"  # if set, rows may name no file outside this folder
FETCH_SECONDS = 30


@dataclass(frozen=True)
class CellReader:
    file: str = ""  # the file that holds the row; relative paths start from its folder
    allow_urls: bool = False

    def read(self, kind: str, cell: Any, number: int) -> MediaItem:
        try:
            return self._read(kind, cell)
        except MediaError as error:
            name = f" ({cell!s:.100})" if isinstance(cell, str | Path) and not str(cell).startswith("data:") else ""
            raise RowError(str(error.naming(f"{kind} {number}{name}"))) from None

    def _read(self, kind: str, cell: Any) -> MediaItem:
        if isinstance(cell, MediaItem):
            return cell
        if isinstance(cell, bytes | bytearray):
            return intake.from_bytes(kind, bytes(cell))
        if isinstance(cell, str | Path):
            return self._named(kind, str(cell))
        if kind == "image" and hasattr(cell, "getexif"):
            return intake.from_image(cell)
        if isinstance(cell, dict):
            if kind == "audio" and cell.get("array") is not None:
                return intake.from_samples(cell["array"], cell.get("sampling_rate"))
            if text := cell.get("base64") or cell.get("data"):
                return intake.from_bytes(kind, _from_base64(text))
            if inner := cell.get("bytes") or cell.get("path") or cell.get("url") or cell.get(kind):
                return self._read(kind, inner)
        samples = ", or an `array` with its `sampling_rate`" if kind == "audio" else ""
        raise MediaError(f"is {describe(cell)}; give a path, a URL or bytes{samples}")

    def _named(self, kind: str, name: str) -> MediaItem:
        if name.startswith("data:"):
            return intake.from_bytes(kind, _from_base64(name))
        if name.lower().startswith(("http://", "https://")):
            if not self.allow_urls:
                raise MediaError("is a URL; download it, or set `allow_media_urls` to have it fetched")
            return _fetched(kind, name)
        if name.startswith(("s3://", "gs://")):
            raise MediaError("is in a cloud bucket; download it, and give its path")
        if "\0" in name or len(name) > 1000:
            raise MediaError(f"is not a path; base64 belongs in the column `{kind}_base64`")
        folder = Path(self.file)
        if not folder.is_dir():
            folder = folder.parent if folder.is_file() else Path()
        path = _found(folder, name.removeprefix("file://"))
        if (root := os.environ.get(ROOT_VARIABLE)) and not Path(os.path.realpath(path)).is_relative_to(root):
            raise MediaError("lies outside the workspace; put its bytes into the data")
        return intake.from_file(kind, path)


def _found(folder: Path, name: str) -> Path:
    """The file's path, trying each Unicode normal form.

    macOS treats both spellings of an accented letter as one name, so files copied from it may not match their rows.
    """
    try:
        os.fsencode(name)
    except UnicodeEncodeError:
        raise MediaError("has a name that this system cannot spell; rename it, or set PYTHONUTF8=1") from None
    spellings = [name, *(unicodedata.normalize(form, name) for form in ("NFC", "NFD"))]
    # LLaMA-Factory's and ms-swift's paths may start from the working folder.
    paths = [start / spelling for start in (folder, Path()) for spelling in spellings]
    return next(filter(os.path.exists, paths), paths[0])


def _from_base64(text: Any) -> bytes:
    try:
        return base64.b64decode("".join(text.rpartition("base64,")[2].split()), validate=True)
    except (ValueError, AttributeError):
        raise MediaError("is not valid base64") from None


def _fetched(kind: str, url: str) -> MediaItem:
    """Download a URL once and cache it, so that every pass over the data and every restart sees the same bytes."""
    pointer = cache_folder("media") / f"{xxhash.xxh3_128_hexdigest(url.encode(errors='replace'))}.url"
    if pointer.exists() and (copy := pointer.with_name(pointer.read_text(encoding="utf-8") or "none")).exists():
        mark_used(pointer)
        mark_used(copy)
        return intake.from_file(kind, copy)
    data, deadline = bytearray(), time.monotonic() + FETCH_SECONDS
    try:
        with request.urlopen(url, timeout=FETCH_SECONDS) as response:
            while len(data) <= intake.MOST_BYTES and (block := response.read1(2**20)):
                data += block
                if time.monotonic() > deadline:
                    raise TimeoutError(f"it takes over {FETCH_SECONDS} s")
    except (OSError, ValueError, HTTPException) as error:
        raise MediaError(f"cannot be fetched: {error}") from None
    fetched = intake.from_bytes(kind, bytes(data))
    pointer.write_text(fetched.digest, encoding="utf-8")
    return fetched
