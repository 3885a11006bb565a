"""Check an image or a clip, and make a `MediaItem` of it."""

import functools
import io
from pathlib import Path
from stat import S_ISREG
from typing import Any

import numpy as np

from trl_ext.atomic_files import replacing
from trl_ext.cache import cache_folder
from trl_ext.cache_limit import mark_used
from trl_ext.media.decoding import MediaError, decode, library, upright
from trl_ext.media.item import MediaItem, digest_of

MOST_BYTES = 2**26


def from_file(kind: str, path: Path) -> MediaItem:
    try:
        status = path.stat()
        if not S_ISREG(status.st_mode):
            raise MediaError("is not a file")
        _check_size(status.st_size)
        return _examined(kind, path.resolve(), status.st_size, status.st_mtime_ns)
    except FileNotFoundError:
        raise MediaError(f"is missing; there is no {path}") from None
    except OSError as error:
        raise MediaError(f"cannot be read: {error.strerror}") from None


def from_bytes(kind: str, data: bytes) -> MediaItem:
    """They are copied to the cache, so that no data set's media stay in memory."""
    _check_size(len(data))
    path = cache_folder("media") / digest_of(data)
    mark_used(path)
    if not (path.exists() and path.stat().st_size == len(data)):
        with replacing(path, sync=False) as partial:
            partial.write_bytes(data)
    return from_file(kind, path)


def from_image(image: Any) -> MediaItem:
    try:
        upright(image).save(file := io.BytesIO(), "PNG", compress_level=1)
    except OSError as error:
        raise MediaError(f"is damaged ({error})") from None
    return from_bytes("image", file.getvalue())


def from_samples(samples: Any, rate: Any) -> MediaItem:
    try:
        values, file = np.asarray(samples), io.BytesIO()
        scale = np.iinfo(values.dtype).max if values.dtype in (np.int16, np.int32) else 1
        values = values.T if values.ndim == 2 and len(values) < values.shape[1] else values  # channels may come first
        # As integers, since a float file's header holds the time of writing.
        library("soundfile").write(file, values.astype(np.float64) / scale, rate, "PCM_32", format="WAV")
    except (TypeError, ValueError, RuntimeError, IndexError):
        raise MediaError("must have an `array` of numbers and a whole `sampling_rate`") from None
    if not (np.abs(values.astype(np.float64)) <= 1.5 * scale).all():
        raise MediaError("has samples that are not between -1 and 1; scale them")
    return from_bytes("audio", file.getvalue())


@functools.lru_cache(maxsize=2**17)
def _examined(kind: str, path: Path, *version: int) -> MediaItem:
    """The whole file is decoded once, as a cut-off one has a sound header."""
    decoded = decode(kind, data := path.read_bytes())
    shape = decoded.size if kind == "image" else (len(decoded[0]), decoded[1])
    return MediaItem(kind, digest_of(data), str(path), shape)


def _check_size(size: int) -> None:
    if not 0 < size <= MOST_BYTES:
        raise MediaError(f"has {size:,} bytes, over the limit of {MOST_BYTES:,}; shrink it" if size else "is empty")
