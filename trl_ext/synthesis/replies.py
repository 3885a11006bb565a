"""Ask for a JSON object with certain fields, and read it out of whatever comes back."""

import json
import re
from contextlib import suppress
from itertools import islice
from typing import Any

from trl_ext.rewards.texts import after_thought

Fields = dict[str, Any]  # each is `str`, `bool`, `int`, `list` (of texts), or a tuple of the texts allowed

TYPES = {str: "string", bool: "boolean", int: "integer", list: "array"}
IN_WORDS = {str: "", bool: " (true or false)", int: " (a whole number)", list: " (a list of texts)"}
TRUTHS = {"true": True, "yes": True, "false": False, "no": False}
# As in "\frac", which JSON reads as a form feed. A line break or a tab may be meant, so those go by the word.
LATEX_AS_CONTROL = str.maketrans({"\b": r"\b", "\f": r"\f"})
LATEX = "times|text(?:bf|it|rm)?|theta|triangle|tfrac|tilde|right(?:arrow)?|rho|rangle|rfloor|rceil|neq|nabla|notin"
STRAY_BACKSLASH = re.compile(rf"""\\(?:(?!(?:{LATEX})(?![a-z]))(["\\/bfnrt]|u[0-9a-fA-F]{{4}})|)""")


def schema_of(fields: Fields) -> dict[str, Any]:
    def of(kind: Any) -> dict[str, Any]:
        if isinstance(kind, tuple):
            return {"type": "string", "enum": list(kind)}
        return {"type": TYPES[kind]} | ({"items": {"type": "string"}} if kind is list else {})

    properties = {name: of(kind) for name, kind in fields.items()}
    return {"type": "object", "properties": properties, "required": list(fields), "additionalProperties": False}


def request_for(fields: Fields) -> str:
    hints = (f" (one of {', '.join(it)})" if isinstance(it, tuple) else IN_WORDS[it] for it in fields.values())
    keys = ", ".join(f'"{name}"{hint}' for name, hint in zip(fields, hints, strict=True))
    return f"Reply with one JSON object, with the key{'s' * (len(fields) > 1)} {keys}."


def read_object(text: str, fields: Fields) -> dict[str, Any] | None:
    """The first object that has all fields, wherever it stands in `text`."""
    text = STRAY_BACKSLASH.sub(lambda match: match[0] if match[1] else r"\\", after_thought(text))
    for start in islice(re.finditer(r'\{\s*"', text), 20):
        with suppress(ValueError, KeyError, RecursionError):
            found = json.JSONDecoder(strict=False).raw_decode(text, start.start())[0]
            return {name: _as(kind, found[name]) for name, kind in fields.items()}
    return None


def whole_characters(text: str) -> str:
    """Half of a surrogate pair can be written in JSON, and in no other format."""
    return text.encode(errors="replace").decode()


def _as(kind: Any, value: Any) -> Any:
    if kind is list and isinstance(value, list) and value:
        return [_as(str, item) for item in value]
    if kind is list or not isinstance(value, str | int | float) or not str(value).strip(" .\n"):
        raise ValueError
    text = whole_characters(str(value).translate(LATEX_AS_CONTROL).strip())
    if isinstance(kind, tuple) and text not in kind:
        raise ValueError
    return TRUTHS[text.lower()] if kind is bool else int(text) if kind is int else text
