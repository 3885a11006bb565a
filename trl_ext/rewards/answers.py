"""Find the one answer that a reply commits to. A list of guesses is no answer."""

import re
from collections.abc import Callable
from decimal import Decimal
from itertools import pairwise
from typing import NamedTuple, TypeVar

from trl_ext.boxed import last_boxed

T = TypeVar("T")

ANSWER_TAGS = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)
HASHES = re.compile(r"####(?![ \t*]*Step\b)[ \t]*([^#\n]*)")  # Markdown has such headings too
PHRASE = re.compile(r"(?:(?i:\banswer(?:\s+is\b|\**\s*:))|^A:)[\s:*]*((?:(?!(?i:\banswer\b)).)*)", re.MULTILINE)
# What stands between the items of a list.
FILLER = re.compile(
    r"(?:</?answer>|[\s,;./|&$*#()\[\]\\-]|\b(?:or|and|maybe|perhaps|possibly|the|final|option)\b)*+", re.IGNORECASE
)
DECIMAL = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
NUMBER = re.compile(rf"((?<![\w)])-)?[$€£¥₹]?({DECIMAL})(?:/({DECIMAL}))?")
FRACTION = re.compile(
    r"(-\s*)?(?:(?<![\d.])(\d+) ?)?\\[dtc]?frac\s*(\{\s*-?[\d.,]+\s*\}|\d)\s*(\{\s*-?[\d.,]+\s*\}|\d)"
)
MIXED = re.compile(r"(?<![\d.,/])(\d+) (\d+)/(\d+)(?![\d/])")
POWER_OF_TEN = re.compile(
    r"(?<![\w.])(\d+(?:\.\d+)?)(?:[eE]|\s*(?:\\times|\\cdot|\u00d7)\s*10\^\{?)([+-]?\d{1,2})(?!\d)\}?"
)
SCALES = {"hundred": 10**2, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
SCALED = re.compile(rf"(?<![\d.,])({DECIMAL})\s*(?:\\text\{{\s*)?({'|'.join(SCALES)})\b", re.IGNORECASE)
# Words after a number that leave its value as it is. A letter that touches it is a variable, as in 2x.
UNIT = re.compile(
    r"(?!.*\b(?:pi|sqrt|squared|cubed|factorial|or|and|half|thirds?)\b)"
    r"(?:(?=[^\W\d]{2}|[\s°%$€£¥₹/])(?:[^\W\d]|[\s°%$€£¥₹/.'()-])*)?"
)
# "A" and "I" before a lower-case word are taken for English words, and not for choices.
LETTER = re.compile(r"(?<![\w'])(?![AI] (?!(?:is|or|and|because|since)\b)[a-z])[A-J](?![\w'\u2019])")


class _Mark(NamedTuple):
    start: int
    end: int
    text: str


def marked_answers(reply: str) -> list[str]:
    """The last answer in tags, in a box or after ####, and any that are listed right before it."""
    return _last_run(_matches(ANSWER_TAGS, reply) + _matches(HASHES, reply) + _boxes(reply), reply)


def stated_answers(reply: str) -> list[str]:
    """The last answer after "the answer is", "Answer:" or "A:", and any that are listed right before it."""
    return _last_run(_matches(PHRASE, reply), reply)


def final_number(reply: str) -> float | None:
    """The number in a marked answer, or else in a stated answer, or else the last number in the reply."""
    marked = marked_answers(reply)
    if any(map(_numbers, marked)):
        return _unanimous(_sole_number, marked)
    stated = stated_answers(reply)
    if any(map(_numbers, stated)):
        return _unanimous(lambda text: _first_unless_listed(_numbers(_result(text)), _value), stated)
    return _first_unless_listed(_numbers(reply)[::-1], _value)


def as_number(text: str) -> float | None:
    """None unless `text` is a number and nothing else."""
    match = NUMBER.fullmatch(_without_latex(text).strip(" \n$%").removesuffix("."))
    return _value(match) if match else None


def as_quantity(text: str) -> float | None:
    """As `as_number`, but the number may have a name or a unit, as in "x = 3", "3 apples" or "$2 million"."""
    text = without_text_commands(_without_latex(with_scales(_result(text)))).strip(" \n$*").removesuffix(".")
    match = NUMBER.match(text)
    return _value(match) if match and UNIT.fullmatch(text[match.end() :]) else None


def with_scales(text: str) -> str:
    """Write out scale words, so that "3 million" becomes 3000000."""
    return SCALED.sub(lambda match: f"{Decimal(match[1].replace(',', '')) * SCALES[match[2].lower()]:f}", text)


def without_text_commands(latex: str) -> str:
    return re.sub(r"\\(?:text(?:bf|it|rm)?|math(?:rm|bf)|mbox)\{([^{}]*)\}", r"\1", latex.replace("\\ ", " "))


def final_letter(reply: str) -> str | None:
    for answers in (marked_answers(reply), stated_answers(reply)):
        answers = [text.upper() if len(text.strip("().* ")) == 1 else text for text in answers]
        if any(map(LETTER.search, answers)):
            return _unanimous(lambda text: _first_unless_listed(list(LETTER.finditer(text)), re.Match.group), answers)
    return _unanimous(str, LETTER.findall(reply))


def _matches(pattern: re.Pattern[str], text: str) -> list[_Mark]:
    return [_Mark(*match.span(), match[1].strip()) for match in pattern.finditer(text) if match[1].strip()]


def _boxes(text: str) -> list[_Mark]:
    boxes = []
    starts = [match.span() for match in re.finditer(r"\\(?:boxed|fbox)", text)]
    for (start, inside), (stop, _) in pairwise([*starts, (len(text), 0)]):
        if (boxed := last_boxed(text[start:stop])) is not None:
            boxes.append(_Mark(start, text.index(boxed, inside) + len(boxed) + 1, boxed.strip()))
    return boxes


def _last_run(marks: list[_Mark], text: str) -> list[str]:
    """The distinct texts of the last mark, and of earlier marks that only `FILLER` separates from it."""
    run: list[_Mark] = []
    for mark in sorted(marks, reverse=True):
        if run and mark.end > run[-1].start:  # it holds the later one, as tags may hold a box
            continue
        if run and not FILLER.fullmatch(text[mark.end : run[-1].start]):
            break
        run.append(mark)
    return list(dict.fromkeys(mark.text for mark in reversed(run)))


def _unanimous(read: Callable[[str], T | None], answers: list[str]) -> T | None:
    """The value that `read` finds in all the answers, or `None` if they disagree."""
    values = set(map(read, answers))
    return values.pop() if len(values) == 1 else None


def _first_unless_listed(matches: list[re.Match[str]], value: Callable[[re.Match[str]], T]) -> T | None:
    """The first match's value, unless it is an item in a list of several values."""
    for one, other in pairwise(matches):
        if not FILLER.fullmatch(one.string[min(one.end(), other.end()) : max(one.start(), other.start())]):
            break
        if value(one) != value(other):
            return None
    return value(matches[0]) if matches else None


def _without_latex(text: str) -> str:
    text = re.sub(r"\\?\$-(?=\d)", "-", text.replace("{,}", ",").replace("\u2212", "-"))
    text = MIXED.sub(_improper, FRACTION.sub(_with_slash, text))
    text = POWER_OF_TEN.sub(lambda match: f"{Decimal(match[1]).scaleb(int(match[2])):f}", text)
    return re.sub(r"\\[!,]|\\(?=[$%])|(?<=[a-z}])\^\{?[23]\}?|\^\{?\\circ\}?", "", text)  # also units, as in cm^2


def _with_slash(fraction: re.Match[str]) -> str:
    sign, whole, top, bottom = (part.strip("{} ") for part in fraction.groups(""))
    is_negative = (sign + top + bottom).count("-") % 2
    minus = "-" if is_negative else ""
    whole_part = f"{whole} " if whole else ""
    return f"{minus}{whole_part}{top.lstrip('-')}/{bottom.lstrip('-')}"


def _improper(mixed: re.Match[str]) -> str:
    whole, top, bottom = map(Decimal, mixed.groups())
    return f"{whole * bottom + top:f}/{bottom}" if top < bottom else mixed[0]


def _numbers(text: str) -> list[re.Match[str]]:
    return list(NUMBER.finditer(_without_latex(text)))


def _result(text: str) -> str:
    """Drop a leading calculation up to its last equals sign, so that "2 + 3 = 5" gives " 5"."""
    return re.sub(r"^(?:[^a-zA-Z=]|\b[a-z]\b|\\times|\\cdot)*=", "", text)


def _sole_number(text: str) -> float | None:
    result = _result(text)
    numbers = _numbers(result)
    return _value(numbers[0]) if len(numbers) == 1 and not re.search(r"\\(?:sqrt|pi)", result) else None


def _value(match: re.Match[str]) -> float | None:
    top, bottom = (float(digits.replace(",", "")) for digits in (match[2], match[3] or "1"))
    return (-top if match[1] else top) / bottom if bottom else None
