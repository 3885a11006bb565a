"""A number as a spreadsheet shows it under its cell's format (ECMA-376 part 1, 18.8.31)."""

import functools
import re
from decimal import ROUND_HALF_UP, Context, Decimal
from fractions import Fraction

TOKEN = re.compile(r'"[^"]*"|\[[^\]]*\]|[\\_*].|general|e[+-]|.', re.IGNORECASE | re.DOTALL)
COLOUR = re.compile(r"\[(black|blue|cyan|green|magenta|red|white|yellow|color ?\d+)\]", re.IGNORECASE)
FRACTION = re.compile(r"(?:([#0])\S* +)?[?#0]+ */ *(?:([?#]+)|([1-9]\d*))")
DIGITS = ("0", "#", "?")
SHOWN_AS_ZERO = {"0": "0", "#": "", "?": ""}  # `?` only pads, to line a column up
EXACT = Context(prec=1000, rounding=ROUND_HALF_UP)


class UnknownFormat(Exception):
    pass


def shown(value: float, number_format: str) -> str:
    """Format `value` as a spreadsheet would under `number_format`."""
    number = Decimal(value) if isinstance(value, int) else Decimal(f"{value:.15g}")  # a sheet keeps 15 digits
    sections = _sections(number_format)
    if number < 0 and len(sections) > 1:
        section = 1
    elif number == 0 and len(sections) > 2:
        section = 2
    else:
        section = 0
    text = _format_section(number.copy_abs(), sections[section]).strip()
    has_sign = number < 0 and section == 0 and re.search("[1-9]", text)
    return f"-{text}" if has_sign else text


@functools.lru_cache(maxsize=256)
def _sections(number_format: str) -> list[list[str]]:
    """The tokens for positive numbers, and perhaps for negative ones and for zero."""
    sections: list[list[str]] = [[]]
    for token in TOKEN.findall(number_format):
        if token == ";":
            sections.append([])
        elif not COLOUR.fullmatch(token) and token[0] not in "_*":  # those two pad the cell
            sections[-1].append(token)
    return [tokens for tokens in sections if "@" not in tokens] or [["general"]]


def _format_section(number: Decimal, tokens: list[str]) -> str:
    lowered = [token.lower() for token in tokens]
    if "general" in lowered:
        place = lowered.index("general")
        return _literal(tokens[:place]) + _general(number) + _literal(tokens[place + 1 :])
    if fraction := FRACTION.fullmatch("".join(tokens).replace("\\ ", " ")):
        return _fraction(number, *fraction.groups(""))
    if "/" in tokens and "?" in tokens:
        raise UnknownFormat
    number = number.scaleb(2 * tokens.count("%"), EXACT)
    for place, token in enumerate(lowered):
        if token in ("e+", "e-"):
            return _scientific(number, tokens[:place], tokens[place], tokens[place + 1 :])
    return _fixed(number, tokens)


def _general(number: Decimal) -> str:
    if number.as_tuple().exponent == 0 or -10 < number.adjusted() < 15:
        return f"{number:f}"
    return f"{float(number):.15G}"


def _fixed(number: Decimal, tokens: list[str]) -> str:
    whole, decimals = _around_the_point(tokens)
    # A comma between digits groups them. One after the last digit divides by a thousand.
    pattern = "".join(token if token in (*DIGITS, ",", ".") else " " for token in tokens)
    thousands = sum(map(len, re.findall(r"[0#?](,+)(?![0#?,])", pattern)))
    places = sum(token in DIGITS for token in decimals)
    rounded = number.scaleb(-3 * thousands, EXACT).quantize(Decimal(1).scaleb(-places), context=EXACT)
    before, _, after = f"{rounded:f}".partition(".")
    text = _whole(before.lstrip("0"), whole, grouped=bool(re.search("[0#?],+[0#?]", pattern)))
    if "." not in tokens:
        return text
    digits = list(after.rstrip("0"))
    for token in ["\\.", *decimals]:
        if token in DIGITS:
            text += digits.pop(0) if digits else SHOWN_AS_ZERO[token]
        else:
            text += _literal([token])
    return text


def _around_the_point(tokens: list[str]) -> tuple[list[str], list[str]]:
    if "." not in tokens:
        return tokens, []
    whole, decimals = tokens[: tokens.index(".")], tokens[tokens.index(".") + 1 :]
    return whole if any(token in DIGITS for token in whole) else [*whole, "#"], decimals


def _whole(digits: str, tokens: list[str], grouped: bool) -> str:
    """The part before the point. Digits fill the places from the right, and the leftmost takes all that remain."""
    parts = ["" if token in DIGITS else _literal([token]) for token in tokens]
    places = [place for place, token in enumerate(tokens) if token in DIGITS]
    for place in reversed(places):
        taken = len(digits) if place == places[0] else 1
        parts[place] = digits[-taken:] or SHOWN_AS_ZERO[tokens[place]]
        digits = digits[:-taken]
    if grouped and places:
        span = slice(places[0], places[-1] + 1)
        parts[span] = [re.sub(r"(?<=\d)(?=(\d{3})+$)", ",", "".join(parts[span]))]
    return "".join(parts)


def _scientific(number: Decimal, mantissa: list[str], mark: str, exponent: list[str]) -> str:
    whole, decimals = ([token for token in part if token in DIGITS] for part in _around_the_point(mantissa))
    step = max(len(whole), 1)
    power = number.adjusted() // step * step if number else 0
    if number.scaleb(-power).quantize(Decimal(1).scaleb(-len(decimals)), context=EXACT) >= 10**step:
        power += step
    sign = "-" if power < 0 else mark[1].strip("-")
    return _fixed(number.scaleb(-power), mantissa) + mark[0] + sign + _fixed(Decimal(abs(power)), exponent)


def _fraction(number: Decimal, whole_place: str, free_places: str, fixed: str) -> str:
    denominator = int(fixed or Fraction(number).limit_denominator(10 ** len(free_places) - 1).denominator)
    numerator = int((number * denominator).to_integral_value(ROUND_HALF_UP))
    if not whole_place:
        return f"{numerator}/{denominator}"
    whole, numerator = divmod(numerator, denominator)
    return f"{whole or SHOWN_AS_ZERO[whole_place]} {numerator}/{denominator}" if numerator else str(whole)


def _literal(tokens: list[str]) -> str:
    text = ""
    for token in tokens:
        if token.startswith("[$"):  # a currency and its locale, as in [$€-407]
            text += token[2:-1].partition("-")[0]
        elif token.startswith("["):  # a condition, or another script's digits
            raise UnknownFormat
        elif token[0] in '"\\':
            text += token[1:-1] if token[0] == '"' else token[1:]
        elif token != ",":
            text += token
    return text
