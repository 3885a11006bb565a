"""Column names: the fields that mean something, the other names that they go by, and the user's own mapping."""

import functools
import re
from collections.abc import Mapping
from typing import Any

from trl_ext.data.problems import RowError
from trl_ext.errors import InputError, did_you_mean

FIELDS = (
    *("messages", "prompt", "completion", "chosen", "rejected", "label", "answer", "text"),
    *(
        "system",
        "tools",
        "chat_template_kwargs",
        "instruction",
        "input",
        "output",
        "history",
        "completions",
        "score",
        "scores",
    ),
    *("image", "images", "image_base64", "audio", "audios", "audio_base64"),
)
NAMEABLE = (*FIELDS, "episode")  # only a log has the last, so other data keeps such a column as its own
ALIASES = {
    "messages": ("conversations", "conversation"),
    "prompt": ("question", "problem", "query", "input"),
    "chosen": ("preferred_output", "chosen_response", "chosen_messages"),
    "rejected": ("non_preferred_output", "rejected_response", "rejected_messages"),
    "completion": ("output", "response"),
    "completions": ("responses", "candidates"),
    "label": ("kto_tag",),
    "score": ("reward",),
    "scores": ("rewards",),
    "system": ("system_prompt", "system_instruction", "systeminstruction"),
}
KNOWN_NAMES = frozenset({*FIELDS, "context", *(name for names in ALIASES.values() for name in names)})
INDEX_COLUMNS = ("Unnamed: 0", "__index_level_0__")

Columns = tuple[tuple[str, str], ...]  # (field, the user's column)


def normalise(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.replace("\ufeff", "").strip()).lower()


def parse_columns(columns: str | Mapping[str, str] | None) -> Columns:
    """Parse the user's mapping of fields to columns, given as `prompt=Frage,chosen=Gut` or as a dict."""
    if isinstance(columns, str):
        pairs = [part.partition("=")[::2] for part in re.split(r",(?=\s*\w+\s*=)", columns)]
    elif isinstance(columns, Mapping | None):
        pairs = list((columns or {}).items())
    else:
        raise InputError(f"`columns` must map fields to your columns, as in `prompt=Frage`, not {columns!r}.")
    for field, column in pairs:
        if not column or normalise(field) not in NAMEABLE:
            hint = did_you_mean(field, NAMEABLE) if column else ""
            raise InputError(
                f"In `columns`, write FIELD=YOUR_COLUMN, with a field from {', '.join(NAMEABLE)}; not `{field}`.{hint}"
            )
    return tuple((normalise(field), str(column)) for field, column in pairs)


def renamed(row: dict[Any, Any], columns: Columns) -> dict[str, Any]:
    return {new: row[old] for new, old in _new_names(tuple(row), columns)}


@functools.lru_cache(maxsize=256)
def _new_names(names: tuple[Any, ...], columns: Columns) -> list[tuple[str, Any]]:
    new = {}
    for field, column in columns:
        matches = [column] if column in names else [name for name in names if normalise(str(name)) == normalise(column)]
        if not matches:
            raise RowError(f"there is no column `{column}` for `{field}`; {list_columns(names)}")
        new[field] = matches[0]
    mapped = dict(new)
    for name in names:
        if name in mapped.values() or name in INDEX_COLUMNS:
            continue
        tidy = normalise(str(name)) if normalise(str(name)) in KNOWN_NAMES else str(name).strip()
        if tidy in mapped:
            tidy = f"original_{tidy}"
        if tidy in new:
            raise RowError(f"`{new[tidy]}` and `{name}` are both read as `{tidy}`; rename or remove one")
        new[tidy] = name
    return list(new.items())


def list_columns(names: Any) -> str:
    return f"the columns are {', '.join(f'`{name}`' for name in names) or 'none'}"
