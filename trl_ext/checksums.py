"""Checksums of files, to tell whether they have changed."""

import hashlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import xxhash

THREADS = 4


def checksums(folder: Path, files: Iterable[Path]) -> dict[str, str]:
    """Each file's checksum, by its path relative to `folder`."""
    ordered = sorted(files)
    with ThreadPoolExecutor(THREADS) as pool:
        digests = list(pool.map(checksum, ordered))
    return {file.relative_to(folder).as_posix(): digest for file, digest in zip(ordered, digests, strict=True)}


def first_changed(folder: Path, recorded: dict[str, str]) -> str | None:
    """The name of a file that is missing or no longer has its checksum."""
    found = checksums(folder, [folder / name for name in recorded if (folder / name).is_file()])
    return next((name for name, digest in recorded.items() if found.get(name) != digest), None)


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
