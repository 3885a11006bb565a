"""Keep the control tokens that a message quotes as text, with the marks that transformers has for that."""

import re
from collections.abc import Iterable
from typing import Any

from transformers.utils.chat_template_utils import encode_marked_chat, mark_control_tokens

OPEN, _, CLOSE = mark_control_tokens("x", re.compile("x"))
ESCAPED_MARKS = re.compile("|".join(re.escape(ascii(mark)[1:-1]) for mark in (OPEN, CLOSE)))


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


def has_marks(text: str) -> bool:
    return OPEN in text or CLOSE in text


def without_marks(text: str) -> str:
    return text.replace(OPEN, "").replace(CLOSE, "")


def encode(tokenizer: Any, text: str) -> list[int]:
    """The tokens of a rendered conversation."""
    if has_marks(text):
        return encode_marked_chat(tokenizer, text)
    return tokenizer.encode(text, add_special_tokens=False)


class Quoter:
    """Marks the given tokens wherever they occur in a value, so that `encode` tokenises them as plain text."""

    def __init__(self, tokenizer: Any, tokens: Iterable[str]) -> None:
        self._tokenizer, self._tokens = tokenizer, any_of(tokens)

    def __call__(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._tokens.sub(self._mark, without_marks(value))
        if isinstance(value, dict):
            return {self(key): self(item) for key, item in value.items()}
        return list(map(self, value)) if isinstance(value, list) else value

    def _mark(self, found: re.Match[str]) -> str:
        token = found[0]
        try:
            encode_marked_chat(self._tokenizer, OPEN + token + CLOSE)
        except ValueError:  # a unigram model finds the token in plain text too, unless that is cut in two
            return token[0] + OPEN + token[1:]
        return OPEN + token + CLOSE
