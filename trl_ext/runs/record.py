"""`run.json` and `metrics.jsonl`."""

from datetime import UTC, datetime
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from trl_ext import __version__
from trl_ext.runs.files import to_json, write_whole

FORMAT_VERSION = 1
PACKAGES = ("torch", "transformers", "accelerate", "datasets", "trl", "peft", "deepspeed")


class RunRecord:
    def __init__(self, folder: Path, description: dict[str, Any], history: list[dict[str, Any]]) -> None:
        """`history` holds the metrics up to the checkpoint that the run starts from. Later lines will come again."""
        self.folder = folder
        self._run = {"format_version": FORMAT_VERSION, **description, "versions": _versions(), "started": _now()}
        write_whole(folder / "metrics.jsonl", "".join(to_json(line) + "\n" for line in history))

    def set_status(self, status: str, step: int) -> None:
        self._run |= {"status": status, "step": step, "updated": _now()}
        write_whole(self.folder / "run.json", to_json(self._run, indent=2) + "\n")

    def log(self, metrics: dict[str, Any]) -> None:
        with (self.folder / "metrics.jsonl").open("a", encoding="utf-8") as file:
            file.write(to_json(metrics) + "\n")


def without_secrets(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: without_secrets(item) for key, item in value.items() if key not in ("token", "hub_token")}


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def _versions() -> dict[str, str]:
    versions = {"trl-ext": __version__}
    for package in PACKAGES:
        try:
            versions[package] = version(package)
        except PackageNotFoundError:
            continue
    return versions
