"""A model's files, known by their content so that another model at the same path does not pass for them."""

import json
import os
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

import xxhash
from huggingface_hub import try_to_load_from_cache

from trl_ext.checksums import checksums
from trl_ext.errors import InputError

BASE_FILE, BASE_FORMAT_VERSION = "trl_ext_base.json", 2
WEIGHT_FILES = ("model*.safetensors", "pytorch_model*.bin", "adapter_model.*")


@dataclass(frozen=True)
class StoredModel:
    name: str  # an absolute path, or a name on the Hub
    content: str
    revision: str | None = None  # the commit, on the Hub
    subfolder: str = ""

    @classmethod
    def of(cls, name: str, options: dict[str, Any] | None = None) -> Self | None:
        """Identify a model's files, given the `options` that it was loaded with. Nothing is downloaded."""
        folder = folder_of(name, options or {})
        files = [] if folder is None else weight_files(folder)
        if folder is None or not files:
            return None
        digests = checksums(folder, files).values()
        content = xxhash.xxh3_128_hexdigest(" ".join(digests).encode())
        subfolder = (options or {}).get("subfolder") or ""
        if Path(name).is_dir():
            return cls(str(Path(name).resolve()), content, None, subfolder)
        snapshot = folder.parents[len(Path(subfolder).parts) - 1] if subfolder else folder
        return cls(name, content, snapshot.name, subfolder)

    def describe(self, home: Path) -> dict[str, Any]:
        """A record to save in `home`. It has the relative path too, so that both folders can be moved together."""
        try:
            relative = None if self.revision else os.path.relpath(self.name, home.resolve())
        except ValueError:  # on another drive
            relative = None
        return asdict(self) | {"relative": relative}

    @classmethod
    def places(cls, description: dict[str, Any], home: Path, *others: str) -> list[Self]:
        """The locations where the described model may be now. None of them is checked."""
        recorded = cls(*(description[key] for key in ("name", "content", "revision", "subfolder")))
        if recorded.revision:
            return [recorded]
        names = [recorded.name, *others]
        if description["relative"]:
            names.insert(0, str(home.resolve() / description["relative"]))
        return [replace(recorded, name=name) for name in dict.fromkeys(map(os.path.realpath, names))]

    @classmethod
    def find(cls, description: dict[str, Any], home: Path, *others: str) -> Self | None:
        for place in cls.places(description, home, *others):
            if place.revision or cls.of(place.name, {"subfolder": place.subfolder}) == place:
                return place
        return None


def folder_of(name: str, options: dict[str, Any]) -> Path | None:
    """A local folder, or the Hub's copy in the cache."""
    if not name:
        return None
    if Path(name).is_dir():
        return Path(name, options.get("subfolder") or "")
    file = Path(options.get("subfolder") or "", "config.json").as_posix()
    try:
        found = try_to_load_from_cache(name, file, options.get("cache_dir"), options.get("revision"))
    except ValueError:  # a path that no longer exists is no name of a repository
        return None
    return Path(found).parent if isinstance(found, str) else None


def weight_files(folder: Path) -> list[Path]:
    """The weight files that loading this folder would read."""
    for pattern in WEIGHT_FILES:
        if files := list(adapter_folder(folder).glob(pattern)):
            return files
    return []


def adapter_folder(folder: Path) -> Path:
    """PEFT saves an adapter that is not named `default` in a subfolder."""
    description = read_base(folder)
    name = description.get("adapter")
    if description.get("format_version") == 1 and not (folder / "adapter_config.json").exists():
        found = [path.parent.name for path in folder.glob("*/adapter_config.json")]
        found = [name for name in found if not name.startswith("checkpoint-")]
        name = found[0] if len(found) == 1 else None
    return folder if name in (None, "default") else folder / str(name)


def holds_adapter(folder: Path) -> bool:
    return (adapter_folder(folder) / "adapter_config.json").exists() and not (folder / "config.json").exists()


def read_base(folder: Path) -> dict[str, Any]:
    """What `loading.describe_base` wrote in this folder. It is empty for an adapter that trl-ext did not save."""
    if not (folder / BASE_FILE).is_file():
        return {}
    try:
        description = json.loads((folder / BASE_FILE).read_bytes())
    except ValueError as error:
        raise InputError(f"{folder / BASE_FILE} is damaged: {error}") from error
    if description["format_version"] > BASE_FORMAT_VERSION:
        raise InputError(f"{folder} was written by a newer trl-ext. Upgrade to load it.")
    return description
