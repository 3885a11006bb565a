"""A model's card. It may be published, so it holds no secret, and no more of a local path than its last part."""

import re
from pathlib import Path
from typing import Any

import xxhash
from huggingface_hub import ModelCardData

from trl_ext.data.mixing import Mixture
from trl_ext.data.sources import Source
from trl_ext.methods import ALL_METHODS
from trl_ext.redaction import redact_values
from trl_ext.runs.files import as_code, write_whole

CARD = "README.md"
MARK = "<!-- trl-ext rewrites this file at each save, until you edit it. {} -->\n"
HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
FOLDERS = re.compile(r"(?<![\w.:/])(?:~?/|[A-Za-z]:\\)(?:[^\s/\\]+[/\\])+")  # of an absolute path within a text
NAMELESS = ("output", "outputs", "trainer_output")


def public_name(name: str) -> str:
    """A name on the Hub as it is, and a path's last part. Only the former has a slash."""
    if HUB_NAME.fullmatch(name) and not Path(name).exists():
        return name
    return Path(name).expanduser().resolve().name if name else ""


def names_of(dataset: Any) -> list[str]:
    """The public names of what a trainer was given as its data. Rows that were made in memory have none."""
    if isinstance(dataset, Mixture):
        return [name for source in dataset.sources.values() for name in names_of(source)]
    if isinstance(dataset, Source | str | Path):
        name = dataset.name if isinstance(dataset, Source) else str(dataset)
        return [public_name(name)] if "/" in name or "*" in name or Path(name).exists() else []
    info = getattr(dataset, "info", None)  # of `datasets`, which names a local file's rows after their format
    name = getattr(info, "dataset_name", "")
    return [name] if name and name != getattr(info, "builder_name", None) else []


def run_title(run: dict[str, Any], folder: Path) -> str:
    """A run's `run_name`, or its folder's. If that is a name which any run might have, its base and method."""
    config = run.get("config", {})
    if config.get("run_name") not in (None, "", config.get("output_dir")):
        return FOLDERS.sub("", config["run_name"])
    name, method = folder.resolve().name, run.get("trainer", "").removesuffix("Trainer").lower()
    if name in NAMELESS:
        return "-".join(filter(None, [Path(_base_of(run)[0]).name, method])) or name
    return name


def model_card(run: dict[str, Any], step: int | None, title: str, library: str, note: str = "") -> str:
    """The card of the weights from `step` of a run, given what its `run.json` holds."""
    given, config = run.get("card", {}), run.get("config", {})
    method = run.get("trainer", "").removesuffix("Trainer")
    base, base_is_on_hub = _base_of(run)
    data, rows = [*given.get("datasets", ())], (run.get("data") or {}).get("rows")
    paper = next((entry.paper for entry in ALL_METHODS.values() if entry.stem == method), "")
    facts = {
        "Base model": base and as_code(base),
        "Method": f"{method} ({paper})" if paper else method,
        "Data": ", ".join(map(as_code, [*data, *given.get("dataset_args", ())])),
        "Rows": rows,
        "Steps": step,
        "Learning rate": config.get("learning_rate"),
        "Versions": ", ".join(f"{package} {version}" for package, version in run.get("versions", {}).items()),
        "Warnings": run.get("warnings") and as_code(FOLDERS.sub("", " ".join(run["warnings"]))),
    }
    if step and step == run.get("kept_step"):
        metric = as_code(config.get("metric_for_best_model") or "loss")
        note = f"Of the run's {run['step']} steps, step {step} was kept, as the best by {metric}. {note}"
    metadata = {
        "base_model": base if base_is_on_hub else None,
        "datasets": [name for name in data if "/" in name] or None,
        "library_name": library,
        "tags": list(dict.fromkeys(filter(None, ["trl-ext", method.lower(), *given.get("tags", ())]))),
        **given.get("metadata", {}),
    }
    lines = "".join(f"- {label}: {value}\n" for label, value in facts.items() if value)
    opening = "Trained with trl-ext." if step != 0 else "Saved with trl-ext, before any training."
    body = f"# {as_code(title)}\n\n{opening}\n\n{lines}\n{note}".strip()
    return f"---\n{ModelCardData(**redact_values(metadata)).to_yaml()}\n---\n\n{redact_values(body)}\n\n"


def write_card(folder: Path, text: str) -> bool:
    """Returns false, and writes nothing, if the folder has a README that the user wrote or edited."""
    path = folder / CARD
    if path.exists():
        found = path.read_text(encoding="utf-8", errors="replace")
        if found != _marked(found.rpartition(MARK.partition("{}")[0])[0]):
            return False
    write_whole(path, _marked(text))
    return True


def _marked(text: str) -> str:
    return text + MARK.format(xxhash.xxh32_hexdigest(text.encode(errors="replace")))


def _base_of(run: dict[str, Any]) -> tuple[str, bool]:
    """Its public name, and whether that is one on the Hub."""
    given, named = run.get("card", {}).get("base"), (run.get("origin") or {}).get("named")
    if named and not given:
        return (named["name"], True) if named["revision"] else (Path(named["name"]).name, False)
    name = public_name(given or run.get("model", ""))
    return name, "/" in name
