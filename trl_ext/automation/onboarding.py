"""Try many models, and keep a table of which train and how."""

import json
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash
import yaml

from trl_ext.automation.remedies import Attempt, classify, remedy
from trl_ext.data.files import Hints
from trl_ext.data.files.text import open_text
from trl_ext.errors import InputError, logger
from trl_ext.generation.model_files import model_digest
from trl_ext.options import POSITIVE, check_options, option, refuse_idle
from trl_ext.processes import run_module, why_it_failed
from trl_ext.redaction import redact, secrets_in_environment
from trl_ext.runs.files import read_versioned, write_versioned, write_whole
from trl_ext.runs.folder import check_writable, locked
from trl_ext.runs.record import versions
from trl_ext.yaml_files import parse_yaml

TABLE, FORMAT_VERSION = "onboarding.json", 1
KILLED = -9  # the exit status after SIGKILL, which is how the system ends a process when memory runs out


@dataclass
class OnboardConfig:
    output_dir: str = option("outputs/onboard", "For the table, the logs and the working settings.")
    manifest: str | None = option(None, "A file with a model on each line, or a YAML or JSON list.")
    hub_top: int | None = option(None, "Add this many of the Hub's most downloaded text models.", POSITIVE)
    max_billions: float = option(1.5, "The most parameters of those, in billions.", POSITIVE)
    timeout: float = option(1800.0, "Seconds for one attempt, with its download.", POSITIVE)
    max_attempts: int = option(4, "For each model.", POSITIVE)
    retry_failed: bool = option(False, "Try again the models that the table has as failed.")

    def __post_init__(self) -> None:
        check_options(self)
        refuse_idle(self, not self.hub_top, "needs `hub_top`", "max_billions")


def onboard(models: list[str], config: OnboardConfig) -> dict[str, Any]:
    """Try each model, and return its entry in the table. A model is tried again only if it or a library has changed."""
    models = list(dict.fromkeys([*models, *_listed(config.manifest), *_from_the_hub(config)]))
    if not models:
        raise InputError("Name some models, or give `--manifest` or `--hub_top`.")
    folder = Path(config.output_dir).expanduser()
    check_writable(folder)
    with locked(folder):
        table = read_versioned(folder / TABLE, FORMAT_VERSION).get("models", {})
        for model in models:
            entry, tried = table.get(model, {}), {"files": model_digest(model), "versions": versions()}
            if entry.get("tried") != tried or (config.retry_failed and entry["status"] == "failed"):
                table[model] = _onboard_one(model, folder, config) | {"tried": tried}
                write_versioned(folder / TABLE, FORMAT_VERSION, {"models": table})
    return {model: table[model] for model in models}


def _onboard_one(model: str, folder: Path, config: OnboardConfig) -> dict[str, Any]:
    stem = re.sub(r"[^\w.-]+", "-", Path(model).name)[:80] + "-" + xxhash.xxh32_hexdigest(model.encode())
    log, attempt, remedies = folder / f"{stem}.log", Attempt(), list[str]()
    while True:
        logger.info(f"Trying {model}" + (f" with {remedies[-1]}." if remedies else "."))
        result = _try(model, attempt, log, config.timeout * attempt.time_factor)
        entry = {"remedies": remedies, "log": log.name} | result
        if result["stage"] == "done":
            return entry | {"status": "works", "config": _write_settings(folder, stem, result["settings"])}
        failure = result.get("failure") or classify(result["error"])
        found = remedy(failure, attempt, result.get("settings", {}))
        if not found or len(remedies) + 1 == config.max_attempts:
            return entry | {"status": "failed", "failure": failure}
        attempt, description = found
        remedies.append(description)


def _write_settings(folder: Path, stem: str, settings: dict[str, Any]) -> str:
    """Save the settings that worked, and return the file's name. A file that differs may hold edits, so it is kept."""
    text, path, number = yaml.safe_dump(settings, sort_keys=False), folder / f"{stem}.yaml", 1
    while path.exists() and path.read_bytes() != text.encode():
        number += 1
        path = folder / f"{stem}-{number}.yaml"
    write_whole(path, text)
    return path.name


def _try(model: str, attempt: Attempt, log: Path, timeout: float) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(dir=log.parent, prefix=".trial-") as name:
        folder = Path(name)
        write_whole(folder / "request.json", json.dumps({"model": model, **vars(attempt)}))
        write_whole(folder / "result.json", json.dumps({"stage": "start"}))
        status = run_module(["trl_ext.automation.trial", name], log, timeout)
        result = json.loads((folder / "result.json").read_bytes())
    if result["stage"] != "done" and "error" not in result:
        if status is None:
            result |= {"failure": "time-out", "error": f"Timed out after {timeout:g} s."}
        else:
            result["error"] = why_it_failed(status, log)
            if status == KILLED:
                result["failure"] = "memory"
    if "error" in result:
        result["error"] = redact(result["error"], secrets_in_environment())
    return result


def _listed(manifest: str | None) -> list[str]:
    if manifest is None:
        return []
    try:
        path = Path(manifest).expanduser()
        with open_text(path, Hints(frozenset())) as file:
            text = file.read()
        if path.suffix.lower() in (".yaml", ".yml", ".json"):
            models = parse_yaml(text, path)
        else:
            names = (line.partition("#")[0].strip() for line in text.splitlines())
            models = [name for name in names if name]
    except OSError as error:
        raise InputError(f"Cannot read {manifest}: {error}") from None
    if not (models and isinstance(models, list) and all(isinstance(model, str) for model in models)):
        raise InputError(f"{manifest} must be a list of model names.")
    return models


def _from_the_hub(config: OnboardConfig) -> list[str]:
    if not config.hub_top:
        return []
    from huggingface_hub import HfApi

    size = f"max:{round(config.max_billions * 1000)}M"
    try:
        found = HfApi().list_models(
            pipeline_tag="text-generation",
            filter="transformers",
            num_parameters=size,
            sort="downloads",
            limit=config.hub_top,
        )
        return [model.id for model in found]
    except Exception as error:  # the client's errors have no common base
        raise OSError(f"Cannot list the Hub's models: {error}") from error
