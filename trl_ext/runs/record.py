"""`run.json`, `metrics.jsonl`, and the files of completions."""

import json
from contextlib import suppress
from datetime import UTC, datetime
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from trl_ext import __version__
from trl_ext.atomic_files import replacing
from trl_ext.errors import logger
from trl_ext.runs.files import read_versioned, to_json, write_whole

FORMAT_VERSION = 1
SAMPLES, HELD_OUT_SAMPLES = "completions.jsonl", "eval_completions.jsonl"
IMAGES = "sample-images"
RECORDS = (IMAGES, SAMPLES, HELD_OUT_SAMPLES, "metrics.jsonl", "run.json")
PACKAGES = ("torch", "transformers", "accelerate", "datasets", "trl", "peft", "deepspeed", "diffusers")


class RunRecord:
    def __init__(self, folder: Path, description: dict[str, Any], history: list[dict[str, Any]], step: int) -> None:
        """Start the records at `step`.

        `history` holds the metrics up to there; later lines are dropped, to be redone.
        """
        self.folder = folder
        self._run = {"format_version": FORMAT_VERSION, **description, "versions": versions(), "started": now()}
        self.update(status="running", step=step)  # first, since run.json shows that the other files are ours
        write_whole(folder / "metrics.jsonl", "".join(to_json(line) + "\n" for line in history))
        for name in (SAMPLES, HELD_OUT_SAMPLES):
            self._keep_samples_up_to(step, folder / name)

    def set_status(self, status: str, step: int) -> None:
        self.update(status=status, step=step)

    def update(self, **values: Any) -> None:
        self._run |= values | {"updated": now()}
        write_whole(self.folder / "run.json", to_json(self._run, indent=2) + "\n")

    def log(self, metrics: dict[str, Any]) -> None:
        with (self.folder / "metrics.jsonl").open("a", encoding="utf-8") as file:
            file.write(to_json(metrics) + "\n")

    def add_samples(self, samples: list[dict[str, Any]], name: str = SAMPLES) -> None:
        with (self.folder / name).open("a", encoding="utf-8") as file:
            file.writelines(to_json(sample) + "\n" for sample in samples)

    def _keep_samples_up_to(self, step: int, path: Path) -> None:
        """Drop the samples of later steps, and a last line that a kill cut short. Damaged lines are set aside."""
        if not path.exists():
            return
        damaged = []
        with replacing(path) as partial, path.open("rb") as lines, partial.open("wb") as kept:
            for line in lines:
                try:
                    if line.endswith(b"\n") and json.loads(line)["step"] <= step:
                        kept.write(line)
                except (ValueError, LookupError, TypeError):
                    damaged.append(line)
            if damaged:
                with path.with_suffix(".damaged").open("ab") as aside:
                    aside.writelines(damaged)
                logger.warning(f"{path} had damaged lines. They are now in {Path(aside.name).name}.")


def read_run(folder: Path) -> dict[str, Any]:
    """`run.json`, or nothing if the folder has none."""
    return read_versioned(folder / "run.json", FORMAT_VERSION)


def without_secrets(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: without_secrets(item) for key, item in value.items() if key not in ("token", "hub_token")}


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def versions() -> dict[str, str]:
    found = {"trl-ext": __version__}
    for package in PACKAGES:
        with suppress(PackageNotFoundError):
            found[package] = version(package)
    return found
