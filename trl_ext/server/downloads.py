"""What a job's zip file holds, and how it is sent."""

import io
import time
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trl_ext.server.cards import CARD, adapter_note, named_card
from trl_ext.server.names import Names
from trl_ext.server.schemas import SavedModel
from trl_ext.server.store import JobRecord

BLOCK = 2**20
ONLY_FOR_RESUMING = (
    *("checkpoint-", "calls.sqlite", "training_args.bin", "optimizer", "scheduler.pt", "scaler.pt", "rng_state"),
    *("reference.safetensors", "trl_ext_state.json"),
)

Contents = dict[str, Path | bytes]  # by the name in the zip file


def files_in(folder: Path) -> dict[str, int]:
    """Each file with its size."""
    found = {}
    for path in sorted(folder.rglob("*")):
        name = path.relative_to(folder).as_posix()
        try:
            if "/." not in f"/{name}" and path.is_file() and not path.is_symlink():
                found[name] = path.stat().st_size
        except FileNotFoundError:  # a running job rotates its checkpoints
            continue
    return found


def contents_of(
    job: JobRecord, chosen: SavedModel | None, saved: list[SavedModel], names: Names, root: Path
) -> Contents:
    """The `chosen` model, or else the whole output. A run's newest checkpoint stands in for its missing result."""
    if chosen:
        folders, places = [chosen.path], {"": chosen}
    elif job.kind == "train" and saved:
        folders, places = [job.output, saved[0].path], {"": saved[0]}
    else:
        folders, places = [job.output], {f"{model.path}/".removeprefix(f"{job.output}/"): model for model in saved}
    files = {
        name: root / folder / name
        for folder in folders
        for name in files_in(root / folder)
        if not any(part.startswith(ONLY_FOR_RESUMING) for part in name.split("/"))
    }
    cards = {name: named_card(path, names.for_card(job)) for name, path in files.items() if path.name == CARD}
    for place, model in places.items():
        if model.adapter_of:
            cards[place + CARD] = cards.get(place + CARD, b"") + adapter_note(names.of(model.adapter_of))
    return {**files, **cards}


def blocks_of(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while block := file.read(BLOCK):
            yield block


def zipped(contents: Contents) -> Iterator[bytes]:
    """Build a zip file while it is sent, so that a model needs neither memory nor a second copy on disk."""
    pipe = _Pipe()
    with zipfile.ZipFile(pipe, "w") as archive:
        for name, content in contents.items():
            if isinstance(content, bytes):
                info = zipfile.ZipInfo(name, time.localtime()[:6])
                info.external_attr = 0o644 << 16
                archive.writestr(info, content)
                continue
            with archive.open(zipfile.ZipInfo.from_file(content, name), "w") as entry:
                for block in blocks_of(content):
                    entry.write(block)
                    yield pipe.take()
    yield pipe.take()


class _Pipe(io.RawIOBase):
    def __init__(self) -> None:
        self._parts: list[bytes] = []

    def write(self, data: Any) -> int:
        self._parts.append(bytes(data))
        return len(data)

    def take(self) -> bytes:
        data, self._parts = b"".join(self._parts), []
        return data
