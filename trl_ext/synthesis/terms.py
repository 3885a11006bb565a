"""Words, also in scripts that put no spaces between them."""

import re
import unicodedata

from trl_ext.rewards.answers import NUMBER, as_number

# Thai, Lao, Myanmar, Khmer, kana, Han and Hangul.
UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\U00020000-\U0003134f"
MARKS = "\u0300-\u036f\u0591-\u05c7\u064b-\u065f\u0900-\u0963\u0966-\u0dff"  # \w leaves out vowel signs
TERM = re.compile(rf"([{UNSPACED}]+)|(?:[^\W{UNSPACED}]|[{MARKS}])+")


def terms_of(text: str) -> list[str]:
    """The words of a text. In a script without spaces, each pair of adjacent characters counts as a word."""
    terms: list[str] = []
    for match in TERM.finditer(unicodedata.normalize("NFKC", text).casefold()):
        run = match[0]
        terms += [run[start : start + 2] for start in range(max(1, len(run) - 1))] if match[1] else [run]
    return terms


def runs_of(terms: list[str], length: int) -> set[str]:
    """The n-grams of `terms`, for n = `length`."""
    return {" ".join(terms[start : start + length]) for start in range(len(terms) - length + 1)}


def numbers_in(text: str) -> set[float | None]:
    """The numbers in a text, apart from those that number the items of a list."""
    text = re.sub(r"(?m)^\s*\d+[.)]\s", "", unicodedata.normalize("NFKC", text))
    return {as_number(match[0]) for match in NUMBER.finditer(text)}
