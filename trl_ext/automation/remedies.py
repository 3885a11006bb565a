"""Why a model's trial failed, and what to try next."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import trl_ext.data

# For errors that come with no kind: those of other libraries, and those that reach the trial only as text, such as
# a report on bad rows. The first pattern that matches counts.
PATTERNS = {
    "remote code": r"trust_remote_code|custom code",
    "memory": r"[Oo]ut ?[Oo]f ?[Mm]emory|MemoryError|allocate memory",
    "template": r"chat template|cannot be rendered",
    "unavailable": r"gated|not a valid model identifier|[Nn]ot [Ff]ound|couldn't connect|Repo id must|no file named",
    "unsupported": r"Unrecognized|does not recognize",
}
PLAIN_TEMPLATE = str(Path(trl_ext.data.__file__).with_name("plain_chat.jinja"))
END_TOKEN = "<|end|>"


@dataclass(frozen=True)
class Attempt:
    tuning: str | None = None
    overrides: dict[str, Any] = field(default_factory=dict)
    time_factor: int = 1


def classify(error: str) -> str:
    """The kind of failure that an error's text points to, for a trial that did not name the kind itself."""
    return next((kind for kind, pattern in PATTERNS.items() if re.search(pattern, error)), "other")


def remedy(failure: str, attempt: Attempt, settings: dict[str, Any]) -> tuple[Attempt, str] | None:
    """The next attempt and its description, or `None`. `settings` are those that failed, if a plan was made."""

    def changed(**overrides: Any) -> Attempt:
        return replace(attempt, overrides=attempt.overrides | overrides)

    if failure == "memory" and settings and not settings.get("load_in_4bit"):
        tuning = "qlora" if settings.get("use_peft") else "lora"
        return replace(changed(activation_checkpointing=True), tuning=tuning), f"{tuning} with checkpointing"
    if failure == "time-out" and attempt.time_factor == 1:  # a download goes on where it stopped
        return replace(attempt, tuning=attempt.tuning or "lora", time_factor=2), "an adapter, and twice the time"
    if failure == "not finite" and "learning_rate" not in attempt.overrides:
        rate = float(f"{settings['learning_rate'] / 10:g}")
        careful = changed(bf16=False, fp16=False, dtype="float32", learning_rate=rate)
        return careful, "float32, and a tenth of the learning rate"
    if failure == "pad token" and "pad_token" not in attempt.overrides:
        return changed(added_tokens=[END_TOKEN], eos_token=END_TOKEN, pad_token=END_TOKEN), "a new end and pad token"
    if failure == "template" and "chat_template_path" not in attempt.overrides:
        return changed(chat_template_path=PLAIN_TEMPLATE), "a plain chat template"
    return None
