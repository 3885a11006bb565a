"""Find an environment or an agent by its name, as in `reasoning_gym:basic_arithmetic,max_terms=3`."""

import inspect
import json
import re
from contextlib import suppress
from typing import Any

from trl_ext.data.layouts import Row
from trl_ext.environments.openenv import OpenEnv
from trl_ext.environments.reasoning_gym import ReasoningGym
from trl_ext.environments.verifiers import Verifiers
from trl_ext.errors import InputError, did_you_mean
from trl_ext.functions import load_function, names_function

# For each prefix: the option that takes it, and its class.
LIBRARIES: dict[str, tuple[str, Any]] = {
    "reasoning_gym": ("environment_factory", ReasoningGym),
    "openenv": ("environment_factory", OpenEnv),
    "verifiers": ("agent", Verifiers),
}


def find_environment(given: Any) -> Any:
    """An `environment_factory`, or a dict of them, from a name, another library's object, or a factory."""
    if isinstance(given, dict):
        return {name: find_environment(factory) for name, factory in given.items()}
    found = _by_name(given, "environment_factory") if isinstance(given, str) else given
    if _descends_from(type(found), "reasoning_gym", "ProceduralDataset"):
        return ReasoningGym(found)
    if isinstance(found, type) and _descends_from(found, "openenv", "Environment"):
        return OpenEnv(found)
    kind = found if isinstance(found, type) else type(found)
    if _descends_from(kind, "openenv", "Environment") or _descends_from(kind, "openenv", "EnvClient"):
        raise InputError("Each episode needs an environment of its own. Give its class, or `openenv:` and its URL.")
    return found


def find_agent(given: Any) -> Any:
    return _by_name(given, "agent") if isinstance(given, str) else given


def make_environment(factory: Any, row: Row) -> Any:
    """As in TRL, a dict of factories is looked up by the row's `environment`."""
    if not isinstance(factory, dict):
        return factory()
    if (name := row.get("environment")) not in factory:
        raise InputError(
            f"A row has the `environment` {name!r}, which has no factory.{did_you_mean(str(name), factory)}"
        )
    return factory[name]()


def gives_reward(environment: Any) -> bool:
    """Of an environment or its class. One that has only tools gives none."""
    return hasattr(environment, "step") or hasattr(environment, "get_reward")


def _by_name(name: str, option: str) -> Any:
    library, _, rest = name.partition(":")
    if (library := library.replace("-", "_")) not in LIBRARIES:
        if names_function(name):
            return load_function(name)
        forms = [f"{prefix}:..." for prefix, (owner, _) in LIBRARIES.items() if owner == option]
        raise InputError(f"`{option}` must be file.py:name or {' or '.join(forms)}, and not `{name}`.")
    owner, kind = LIBRARIES[library]
    if owner != option:
        raise InputError(f"Give `{library}:...` as `{owner}`, and not as `{option}`.")
    subject, *pairs = re.split(r",\s*(?=[\w.]+=)", rest)
    options = _nested(pairs)
    try:
        inspect.signature(kind).bind(subject, **options)
    except TypeError as error:
        raise InputError(f"`{library}` {error}.") from None
    return kind(subject, **options)


def _nested(pairs: list[str]) -> dict[str, Any]:
    """From `a.b=1` to `{"a": {"b": 1}}`."""
    options: dict[str, Any] = {}
    for pair in pairs:
        path, _, text = pair.partition("=")
        *parents, name = path.split(".")
        level = options
        for parent in parents:
            level = level.setdefault(parent, {}) if isinstance(level, dict) else level
        if not isinstance(level, dict) or name in level:
            raise InputError(f"The option `{path}` is given twice.")
        level[name] = _value(text)
    return options


def _value(text: str) -> Any:
    """JSON, or else text. `null` stays text, since it is the name of a harness."""
    with suppress(ValueError):
        if (value := json.loads(text.lower() if text in ("True", "False") else text)) is not None:
            return value
    return text


def _descends_from(kind: type, package: str, name: str) -> bool:
    """This imports nothing, as the package need not be installed."""
    return any(base.__name__ == name and base.__module__.partition(".")[0] == package for base in kind.__mro__)
