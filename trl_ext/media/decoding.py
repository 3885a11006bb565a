"""From a file's bytes to pixels or samples, within limits."""

import io
import warnings
from typing import Any

import numpy as np

from trl_ext.errors import InputError, import_extra

MAX_PIXELS, MAX_SAMPLES = 50_000_000, 2**26
IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")  # Pillow would hand some others to outside programs


class MediaError(InputError):
    """A fault in a media file. A message such as `is empty` lacks its subject, which `naming` adds."""

    def naming(self, subject: str) -> "MediaError":
        return MediaError(f"{subject} {self}")


def decode(kind: str, data: bytes) -> Any:
    return (_decode_image if kind == "image" else _decode_audio)(io.BytesIO(data))


def _decode_image(file: io.BytesIO) -> Any:
    images = library("PIL.Image")
    try:
        with warnings.catch_warnings(action="ignore", category=images.DecompressionBombWarning):
            return upright(images.open(file, formats=IMAGE_FORMATS))
    except images.DecompressionBombError:
        raise MediaError(f"has over {MAX_PIXELS:,} pixels; shrink it") from None
    except images.UnidentifiedImageError:
        raise MediaError(f"is not in a known format; save it as one of {', '.join(IMAGE_FORMATS)}") from None
    except MediaError:
        raise
    except Exception as error:  # each of Pillow's decoders raises its own types
        raise MediaError(f"is damaged ({error})") from None


def upright(image: Any) -> Any:
    """As a viewer shows it: turned as its EXIF says, and on white where it is transparent."""
    images = library("PIL.Image")
    if image.width * image.height > MAX_PIXELS:
        raise MediaError(f"has over {MAX_PIXELS:,} pixels; shrink it")
    image = library("PIL.ImageOps").exif_transpose(image)
    if image.mode.startswith("I;16"):  # `convert` would clip it to white
        image = images.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = images.alpha_composite(images.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _decode_audio(file: io.BytesIO) -> tuple[np.ndarray, int]:
    soundfile = library("soundfile")
    try:
        with soundfile.SoundFile(file) as sound:
            if sound.frames * sound.channels > MAX_SAMPLES:
                raise MediaError(f"has over {MAX_SAMPLES:,} samples; cut it")
            samples = sound.read(dtype="float32", always_2d=True).mean(1)
    except soundfile.SoundFileError:
        raise MediaError("is damaged or not in a known format; save it as WAV, FLAC, Ogg or MP3") from None
    if not (len(samples) and np.isfinite(samples).all()):
        raise MediaError("has no samples, or some that are not finite")
    return samples, sound.samplerate


def library(module: str) -> Any:
    return import_extra(module, "multimodal")
