"""lm-eval's tasks by name, and which of them may run. Nothing here runs a task's code or fetches its data."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import lm_eval
from lm_eval.tasks import TaskManager
from lm_eval.tasks._index import Entry, Kind
from lm_eval.tasks._yaml_loader import load_yaml

from trl_ext.cache import Store
from trl_ext.errors import InputError, did_you_mean, logger
from trl_ext.evaluation.config import BenchmarkConfig

BUILT_IN = Path(lm_eval.__file__).resolve().parent / "tasks"
# These execute what the model writes, though they are not marked `unsafe_code`.
UNMARKED = ("score/math", "slr_bench")
NEEDS_TRUST = "{} runs code from the Hub. If you trust that, set `trust_remote_code`."


class Catalogue:
    """Refuses the tasks of `config` if they are unknown or may not run. Otherwise `manager` can load them."""

    def __init__(self, config: BenchmarkConfig, trust_remote_code: bool = False) -> None:
        self._folder = Path(config.task_path).expanduser().resolve() if config.task_path else None
        if self._folder and not self._folder.is_dir():
            raise InputError(f"`task_path` must be a folder of task files, and {config.task_path} is none.")
        self.manager = TaskManager(include_path=self._folder, include_defaults=False)
        self._trusts, self._has_built_in = trust_remote_code, False
        for name in config.tasks or ():
            if not self._find(name):
                hint = self._unreadable_file() or did_you_mean(name, self.manager.task_index)
                raise InputError(f"`tasks`: lm-eval has no task `{name}`.{hint or ' `lm-eval ls tasks` lists them.'}")
            for settings in self._settings_within(name, ()):
                self._check(name, settings)

    def _find(self, name: str) -> Entry | None:
        index = self.manager.task_index
        if name not in index and not self._has_built_in:
            index.update(_built_in() | index)
            self._has_built_in = True
        return index.get(name)

    def _settings_within(self, member: str | dict[str, Any], outer: tuple[str, ...]) -> Iterator[dict[str, Any]]:
        """The settings of a task, or those of a group or a tag and of all its members."""
        inline = member if isinstance(member, dict) else {}
        name = str(inline.get("group") or inline.get("task") or member)
        if name in outer:
            raise InputError(f"The group `{name}` contains itself.")
        settings = inline
        if entry := self._find(name):
            stored = load_yaml(entry.yaml_path, resolve_func=False) if entry.yaml_path else {"task": sorted(entry.tags)}
            settings = stored | {"file": entry.yaml_path} | inline
        yield settings
        for inner in settings["task"] if isinstance(settings.get("task"), list) else ():
            yield from self._settings_within(inner, (*outer, name))

    def _check(self, name: str, settings: dict[str, Any]) -> None:
        file = settings.get("file")
        if settings.get("unsafe_code") or (file and any(file.is_relative_to(BUILT_IN / it) for it in UNMARKED)):
            raise InputError(
                f"`tasks`: `{name}` would run code that the model writes, outside the sandbox. "
                "To measure code, give its rows as `dataset_name` with the reward `code`."
            )
        if settings.get("doc_to_image") or settings.get("doc_to_audio"):
            raise InputError(f"`tasks`: `{name}` has images or audio, and benchmarks run on text alone.")
        if not self._trusts and _asks_for_remote_code(settings):
            raise InputError(NEEDS_TRUST.format(f"`tasks`: `{name}`"))

    def _unreadable_file(self) -> str:
        """lm-eval skips such a file in silence."""
        for file in sorted(self._folder.rglob("*.yaml")) if self._folder else ():
            try:
                load_yaml(file, resolve_func=False)
            except Exception as error:
                return f" It cannot read {file}: {error}"
        return ""


def _asks_for_remote_code(settings: dict[str, Any]) -> bool:
    """As far as a task's files show it. A metric that its code downloads is refused when that happens."""
    if any(isinstance(metric, dict) and metric.get("hf_evaluate") for metric in settings.get("metric_list") or ()):
        return True
    return any(b"trust_remote_code=True" in module.read_bytes() for module in _modules(settings))


def _modules(value: Any) -> set[Path]:
    """The Python files that a task's settings name. Unresolved, `!function` reads as `/folder/module.function`."""
    if isinstance(value, dict | list):
        return set().union(*map(_modules, value.values() if isinstance(value, dict) else value))
    if isinstance(value, str) and re.fullmatch(r"/.*/\w+\.\w+", value) and Path(value).with_suffix(".py").is_file():
        return {Path(value).with_suffix(".py")}
    return set()


def _built_in() -> dict[str, Entry]:
    """lm-eval reads all its thousands of task files to know their names, so the result is cached."""
    store, key = Store("tasks", f"{lm_eval.__version__} {BUILT_IN}"), b"index"
    (stored,) = store.get([key])
    if stored is None:
        logger.info("Listing lm-eval's tasks. This is done only once.")
        entries = TaskManager().task_index.values()
        listed = [(it.name, it.kind.name, it.yaml_path and str(it.yaml_path.resolve()), [*it.tags]) for it in entries]
        store.put([key], [stored := json.dumps(listed).encode()])
    return {
        name: Entry(name, Kind[kind], path and Path(path), tags=set(tags))
        for name, kind, path, tags in json.loads(stored)
    }
