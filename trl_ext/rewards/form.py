"""Rewards for the form of a completion. They need no answer."""

import re
from typing import Any

from trl_ext.rewards.texts import Text, after_thought, replies_of


def default(stop_reasons: list[str], **_: Any) -> list[float]:
    """1 if the completion ended by itself, and 0 if it ran into the length limit."""
    return [float(reason == "stop") for reason in stop_reasons]


def format(
    completions: list[Text], stop_reasons: list[str], prompt_texts: list[str] | None = None, **_: Any
) -> list[float]:
    """0.25 each: over 50 characters, several paragraphs, not opening with the word "I", and ending by itself."""

    def score(reply: str, stop_reason: str) -> float:
        text = after_thought(reply).strip()
        if not text:
            return 0.0
        is_long = len(" ".join(text.split())) > 50
        has_paragraphs = bool(re.search(r"\n[ \t\r]*\n", text))
        opens_well = not re.match(r"I\b", text)
        return sum([is_long, has_paragraphs, opens_well, stop_reason == "stop"]) / 4

    return [score(*row) for row in zip(replies_of(completions, prompt_texts), stop_reasons, strict=True)]
