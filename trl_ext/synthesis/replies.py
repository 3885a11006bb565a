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
# JSON reads the start of "\frac" as a form feed, so such control characters are turned back. "\n", "\r" and "\t" may be
# meant, so they count as LaTeX only where they begin one of the commands in `LATEX`.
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
    hints = (f" (one of {', '.join(kind)})" if isinstance(kind, tuple) else IN_WORDS[kind] for kind in fields.values())
    keys = ", ".join(f'"{name}"{hint}' for name, hint in zip(fields, hints, strict=True))
    noun = "keys" if len(fields) > 1 else "key"
    return f"Reply with one JSON object, with the {noun} {keys}."


def read_object(text: str, fields: Fields) -> dict[str, Any] | None:
    """The first object that has all fields, wherever it stands in `text`."""
    text = STRAY_BACKSLASH.sub(lambda match: match[0] if match[1] else r"\\", after_thought(text))
    for start in islice(re.finditer(r'\{\s*"', text), 20):
        with suppress(ValueError, KeyError, RecursionError):
            found = json.JSONDecoder(strict=False).raw_decode(text, start.start())[0]
            return {name: _converted(kind, found[name]) for name, kind in fields.items()}
    return None


def whole_characters(text: str) -> str:
    """Replace lone surrogates, which JSON can carry and UTF-8 cannot."""
    return text.encode(errors="replace").decode()


def _converted(kind: Any, value: Any) -> Any:
    if kind is list and isinstance(value, list) and value:
        return [_converted(str, item) for item in value]
    if kind is list or not isinstance(value, str | int | float) or not str(value).strip(" .\n"):
        raise ValueError
    text = whole_characters(str(value).translate(LATEX_AS_CONTROL).strip())
    if isinstance(kind, tuple) and text not in kind:
        raise ValueError
    if kind is bool:
        return TRUTHS[text.lower()]
    return int(text) if kind is int else text
