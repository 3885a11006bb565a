"""An image or a clip, known by its content and decoded only when it is needed."""

import base64
import functools
import io
import mimetypes
import os
import warnings
from pathlib import Path
from stat import S_ISREG
from typing import Any, NamedTuple

import numpy as np
import xxhash

from trl_ext.cache import cache_folder
from trl_ext.errors import InputError, import_extra

KINDS = ("image", "audio")
MOST_BYTES, MOST_PIXELS, MOST_SAMPLES = 2**26, 50_000_000, 2**26
IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")  # Pillow would hand some others to outside programs


class MediaError(InputError):
    """The message has no subject, as in `is empty`, until `naming` gives it one."""

    def naming(self, subject: str) -> "MediaError":
        return MediaError(f"{subject} {self}")


class Medium(NamedTuple):
    kind: str
    digest: str
    path: str
    shape: tuple[int, int]  # an upright image's width and height, or a clip's samples and their rate

    def __repr__(self) -> str:
        """Without the path, so that the fingerprint of a data set survives a move."""
        return f"<{self.kind} {self.digest}>"

    def load(self, rate: int | None = None) -> Any:
        """An upright RGB image, or mono samples at `rate`."""
        decoded = _decode(self.kind, self._read())
        if self.kind == "image":
            return decoded
        samples, own_rate = decoded
        return samples if rate in (None, own_rate) else _extra("soxr").resample(samples, own_rate, rate)

    @property
    def is_a_copy(self) -> bool:
        """Whether its file is ours, made for bytes that had none."""
        return Path(self.path).stem == self.digest and Path(self.path).parent == cache_folder("media").resolve()

    def as_url(self) -> str:
        kind = mimetypes.guess_type(self.path)[0] or f"{self.kind}/unknown"
        return f"data:{kind};base64,{base64.b64encode(self._read()).decode()}"

    def _read(self) -> bytes:
        try:
            data = Path(self.path).read_bytes()
        except OSError as error:
            raise MediaError(f"The {self.kind} {self.path} can no longer be read: {error.strerror}.") from None
        if xxhash.xxh3_128_hexdigest(data) != self.digest:
            raise MediaError(
                f"The {self.kind} {self.path} has changed since it was checked. Restore it, or start anew."
            )
        return data


def from_file(kind: str, path: Path) -> Medium:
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


def from_bytes(kind: str, data: bytes) -> Medium:
    """They are copied to the cache, so that no data set's media stay in memory."""
    _check_size(len(data))
    path = cache_folder("media") / xxhash.xxh3_128_hexdigest(data)
    if not (path.exists() and path.stat().st_size == len(data)):
        (partial := path.with_suffix(f".{os.getpid()}.partial")).write_bytes(data)
        partial.replace(path)
    return from_file(kind, path)


def from_image(image: Any) -> Medium:
    try:
        _upright(image).save(file := io.BytesIO(), "PNG", compress_level=1)
    except OSError as error:
        raise MediaError(f"is damaged ({error})") from None
    return from_bytes("image", file.getvalue())


def from_samples(samples: Any, rate: Any) -> Medium:
    try:
        values, file = np.asarray(samples), io.BytesIO()
        scale = np.iinfo(values.dtype).max if values.dtype in (np.int16, np.int32) else 1
        values = values.T if values.ndim == 2 and len(values) < values.shape[1] else values  # channels may come first
        # As integers, since a float file's header holds the time of writing.
        _extra("soundfile").write(file, values.astype(np.float64) / scale, rate, "PCM_32", format="WAV")
    except (TypeError, ValueError, RuntimeError, IndexError):
        raise MediaError("must have an `array` of numbers and a whole `sampling_rate`") from None
    if not (np.abs(values.astype(np.float64)) <= 1.5 * scale).all():
        raise MediaError("has samples that are not between -1 and 1; scale them")
    return from_bytes("audio", file.getvalue())


@functools.lru_cache(maxsize=2**17)
def _examined(kind: str, path: Path, *version: int) -> Medium:
    """The whole file is decoded once, as a cut-off one has a sound header."""
    decoded = _decode(kind, data := path.read_bytes())
    shape = decoded.size if kind == "image" else (len(decoded[0]), decoded[1])
    return Medium(kind, xxhash.xxh3_128_hexdigest(data), str(path), shape)


def _check_size(size: int) -> None:
    if not 0 < size <= MOST_BYTES:
        raise MediaError(f"has {size:,} bytes, over the limit of {MOST_BYTES:,}; shrink it" if size else "is empty")


def _decode(kind: str, data: bytes) -> Any:
    return (_decode_image if kind == "image" else _decode_audio)(io.BytesIO(data))


def _decode_image(file: io.BytesIO) -> Any:
    images = _extra("PIL.Image")
    try:
        with warnings.catch_warnings(action="ignore", category=images.DecompressionBombWarning):
            return _upright(images.open(file, formats=IMAGE_FORMATS))
    except images.DecompressionBombError:
        raise MediaError(f"has over {MOST_PIXELS:,} pixels; shrink it") from None
    except images.UnidentifiedImageError:
        raise MediaError(f"is not in a known format; save it as one of {', '.join(IMAGE_FORMATS)}") from None
    except MediaError:
        raise
    except Exception as error:  # each decoder has its own
        raise MediaError(f"is damaged ({error})") from None


def _upright(image: Any) -> Any:
    """As a viewer shows it: turned as its EXIF says, and on white where it is transparent."""
    images = _extra("PIL.Image")
    if image.width * image.height > MOST_PIXELS:
        raise MediaError(f"has over {MOST_PIXELS:,} pixels; shrink it")
    image = _extra("PIL.ImageOps").exif_transpose(image)
    if image.mode.startswith("I;16"):  # `convert` would clip it to white
        image = images.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = images.alpha_composite(images.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _decode_audio(file: io.BytesIO) -> tuple[np.ndarray, int]:
    soundfile = _extra("soundfile")
    try:
        with soundfile.SoundFile(file) as sound:
            if sound.frames * sound.channels > MOST_SAMPLES:
                raise MediaError(f"has over {MOST_SAMPLES:,} samples; cut it")
            samples = sound.read(dtype="float32", always_2d=True).mean(1)
    except soundfile.SoundFileError:
        raise MediaError("is damaged or not in a known format; save it as WAV, FLAC, Ogg or MP3") from None
    if not (len(samples) and np.isfinite(samples).all()):
        raise MediaError("has no samples, or some that are not finite")
    return samples, sound.samplerate


def _extra(module: str) -> Any:
    return import_extra(module, "multimodal")
