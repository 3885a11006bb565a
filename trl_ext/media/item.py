"""An image or a clip, known by its content and decoded only when it is needed."""

import base64
import hashlib
import mimetypes
from pathlib import Path
from typing import Any, NamedTuple

from trl_ext.media.decoding import MediaError, decode, library

KINDS = ("image", "audio")


class MediaItem(NamedTuple):
    kind: str
    digest: str
    path: str
    shape: tuple[int, int]  # an upright image's width and height, or a clip's samples and their rate

    def __repr__(self) -> str:
        """Without the path, so that the fingerprint of a data set survives a move."""
        return f"<{self.kind} {self.digest}>"

    def load(self, rate: int | None = None) -> Any:
        """An upright RGB image, or mono samples at `rate`."""
        decoded = decode(self.kind, self._read())
        if self.kind == "image":
            return decoded
        samples, own_rate = decoded
        return samples if rate in (None, own_rate) else library("soxr").resample(samples, own_rate, rate)

    @property
    def is_a_copy(self) -> bool:
        """Whether the file is a copy in our cache, made for media that were given as bytes."""
        return Path(self.path).name == self.digest

    def as_url(self) -> str:
        kind = mimetypes.guess_type(self.path)[0] or f"{self.kind}/unknown"
        return f"data:{kind};base64,{base64.b64encode(self._read()).decode()}"

    def _read(self) -> bytes:
        try:
            data = Path(self.path).read_bytes()
        except OSError as error:
            raise MediaError(f"The {self.kind} {self.path} can no longer be read: {error.strerror}.") from None
        if digest_of(data) != self.digest:
            raise MediaError(
                f"The {self.kind} {self.path} has changed since it was checked. Restore it, or start anew."
            )
        return data


def digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]
