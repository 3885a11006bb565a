"""Take secrets out of text that others will read."""

import os
import re
from collections.abc import Iterable
from typing import Any

SECRET_NAME = r"(?:(?<![a-z])(?:token|key|secret|password|passwd|credentials?)|apikey)"
KNOWN_FORMS = re.compile(
    r"\b(?:hf_[A-Za-z0-9]{20,}|sk-[\w-]{16,}|gh[pousr]_\w{20,}|github_pat_\w{20,}|AKIA[A-Z0-9]{16}|wandb_v1_\w{20,})"
    r"|(?<=Bearer )[\w.~+/=-]{8,}|(?<=://)[^/\s@]+(?=@)"
)
ASSIGNED = re.compile(
    r"""((?:api[_-]?key|(?:hub|hf|access|auth)[_-]token|secret|password|[?&](?:token|key))["']?\s*[:=]\s*["']?)[^\s"',&]{6,}""",
    re.IGNORECASE,
)
REMOVED = "[removed]"


def secrets_in_environment() -> list[str]:
    named = (value for name, value in os.environ.items() if re.search(rf"{SECRET_NAME}(?![a-z])", name, re.IGNORECASE))
    return [value.strip() for value in named if len(value.strip()) >= 8]


def redact(text: str, secrets: Iterable[str]) -> str:
    """Removes `secrets`, and whatever has the form of one."""
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, REMOVED)
    return ASSIGNED.sub(rf"\1{REMOVED}", KNOWN_FORMS.sub(REMOVED, text))


def redact_values(value: Any, name: str = "") -> Any:
    """A copy of nested settings in which every string that looks like a secret, by its key or its form, is removed."""
    if isinstance(value, dict):
        return {key: redact_values(item, str(key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [redact_values(item, name) for item in value]
    if not isinstance(value, str):
        return value
    is_secret = re.search(rf"(?:{SECRET_NAME}|authorization)$", name, re.IGNORECASE)
    return REMOVED if is_secret else redact(value, secrets_in_environment())
