"""What a run began with, as its records say."""

import json
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

from huggingface_hub import snapshot_download

from trl_ext.errors import InputError, logger
from trl_ext.models import stored
from trl_ext.models.stored import StoredModel
from trl_ext.runs.record import read_run


@dataclass(frozen=True)
class Origin:
    """The models that a run depends on. A field is `None` if that model existed only in memory."""

    named: StoredModel | None = None  # the stored model that the given name resolved to
    start: StoredModel | None = None  # the model as it was before the first step
    base: StoredModel | None = None  # the base model that the run's adapter needs

    def describe(self, home: Path) -> dict[str, Any]:
        return {name: model and model.describe(home) for name, model in vars(self).items()}

    @classmethod
    def recorded(cls, description: dict[str, Any], home: Path, *others: str) -> Self:
        """Read what `describe` wrote. Each model is placed where it is found now, or else where it was."""

        def place(model: dict[str, Any]) -> StoredModel:
            return StoredModel.find(model, home, *others) or StoredModel.places(model, home)[-1]

        models = [description[item.name] for item in fields(cls)]
        return cls(*(place(model) if model else None for model in models))


def base_of(model: str) -> str | None:
    """The model that a run, its checkpoint or an adapter began with, with any earlier adapter."""
    folder = Path(model).expanduser()
    home = folder.parent if folder.name.startswith("checkpoint-") else folder
    run = read_run(home)
    if not run:
        home = folder
    origin = run.get("origin") or stored.read_base(home).get("origin")
    if origin is None:  # written in format 1, or not by trl-ext
        return (run["model"] or None) if run else _named_base(folder)
    if origin["start"] is None:
        logger.info(f"{model} began with weights that are in no folder, so it has no base unless you name one.")
        return None
    start = StoredModel.find(origin["start"], home)
    if start is None:
        raise InputError(
            f"{model} began with the model in {origin['start']['name']}, which is gone or has other weights now. "
            "Restore it, or name the model to compare with as `base`."
        )
    return _loadable_name(start)


def folders_needed(folder: Path) -> list[Path]:
    """Every local folder that loading the model saved in `folder` may read."""
    if not stored.holds_adapter(folder):
        return [folder]
    if base := (stored.read_base(folder).get("origin") or {}).get("base"):
        names = [place.name for place in StoredModel.places(base, folder)]
    else:
        names = [_named_base(folder) or ""]
    return [folder, *(Path(name) for name in names if name and Path(name).is_dir())]


def _named_base(folder: Path) -> str | None:
    config = stored.adapter_folder(folder) / "adapter_config.json"
    return json.loads(config.read_bytes()).get("base_model_name_or_path") if config.exists() else None


def _loadable_name(model: StoredModel) -> str:
    """A name or path that loads this very model. A Hub name means the newest commit, so an older one is downloaded."""
    if not model.revision:
        return str(Path(model.name, model.subfolder))
    newest = stored.folder_of(model.name, {})
    if newest and newest.name == model.revision and not model.subfolder:
        return model.name
    wanted = ["*.safetensors", "pytorch_model*.bin", "*.json", "*.jinja", "*.txt", "*.model", "*.py"]
    return str(Path(snapshot_download(model.name, revision=model.revision, allow_patterns=wanted), model.subfolder))
