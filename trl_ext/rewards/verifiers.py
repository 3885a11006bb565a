"""Rewards that check a completion against the `answer` column. A gold answer that cannot be read gives None."""

import re
from collections.abc import Callable
from typing import Any

from trl_ext.rewards.answers import (
    ANSWER_TAGS,
    as_number,
    as_quantity,
    final_letter,
    final_number,
    marked_answers,
    stated_answers,
    with_scales,
    without_text_commands,
)
from trl_ext.rewards.calling import Scores, note_unscored
from trl_ext.rewards.maths import are_equal
from trl_ext.rewards.texts import THOUGHT_TAG, Text, after_thought, replies_of

TOLERANCE = 1e-5
GOLD_FORMS = {"gsm8k": "one number", "soft_math": "one number", "mcqa": "a letter from A to J"}
ONE_THOUGHT = re.compile(rf"\s*<({THOUGHT_TAG})>\s*+(?:(?!</?\1>).)+</\1>(?:(?!</?\1>).)*", re.DOTALL)


def gsm8k(completions: list[Text], answer: list[Any], prompt_texts: list[str] | None = None, **_: Any) -> Scores:
    """1 if the final number is the answer."""
    return _scores("gsm8k", _same_number, completions, answer, prompt_texts)


def math(completions: list[Text], answer: list[Any], prompt_texts: list[str] | None = None, **_: Any) -> Scores:
    """1 if the final expression equals the answer, by math-verify."""
    return _scores("math", _same_expression, completions, answer, prompt_texts)


def soft_math(completions: list[Text], answer: list[Any], prompt_texts: list[str] | None = None, **_: Any) -> Scores:
    """1 if the final number is the answer, 0.5 if it is within 10%, 0.2 for any other, and 0 for none."""
    return _scores("soft_math", _nearness, completions, answer, prompt_texts)


def mcqa(completions: list[Text], answer: list[Any], prompt_texts: list[str] | None = None, **_: Any) -> Scores:
    """1 if the one letter chosen, of A to J, is the answer."""
    return _scores("mcqa", _same_letter, completions, answer, prompt_texts)


def reasoning(completions: list[Text], answer: list[Any], prompt_texts: list[str] | None = None, **_: Any) -> Scores:
    """0.2 for one thought in tags, 0.2 for one answer in tags, and 0.6 if that is right (0.4 if it has no tags)."""
    return _scores("reasoning", _reasoned, completions, answer, prompt_texts)


def multimodal(completions: list[Text], answer: list[Any], prompt_texts: list[str] | None = None, **_: Any) -> Scores:
    """1 if the final number or the stated answer is the answer, apart from case, punctuation and articles."""
    return _scores("multimodal", _same_short_answer, completions, answer, prompt_texts)


def _scores(
    name: str,
    check: Callable[[str, str], float | None],
    completions: list[Text],
    answers: list[Any],
    prompt_texts: list[str] | None,
) -> Scores:
    def score(reply: str, answer: Any) -> float | None:
        gold = _gold_text(answer)
        result = check(reply, gold) if gold else None
        return None if result is None else float(result)

    scores = [score(*row) for row in zip(replies_of(completions, prompt_texts), answers, strict=True)]
    note_unscored(name, GOLD_FORMS.get(name, "an expression, or words"), answers, scores)
    return scores


def _gold_text(answer: Any) -> str:
    """A cell of the `answer` column as text. Of a worked solution, only the final answer is kept."""
    if answer is None:
        return ""
    text = f"{answer:.12f}".rstrip("0").rstrip(".") if type(answer) is float else str(answer)
    final_answer = ", ".join(marked_answers(text) or stated_answers(text))
    return (final_answer or text).strip()


def _nearness(reply: str, gold: str) -> float | None:
    wanted = as_quantity(gold)
    if wanted is None:
        return None
    text = after_thought(reply)
    # "3 million" is also 3, for a question that asks how many millions.
    numbers = [number for number in map(final_number, {text, with_scales(text)}) if number is not None]
    if not numbers:
        return 0.0
    gap = min(abs(number - wanted) for number in numbers)
    tolerance = min(TOLERANCE, abs(wanted) / 1000 or TOLERANCE)  # tighter for a tiny answer, unless that is 0
    if gap <= tolerance:
        return 1.0
    return 0.5 if gap <= 0.1 * abs(wanted) else 0.2


def _same_number(reply: str, gold: str) -> bool | None:
    nearness = _nearness(reply, gold)
    return None if nearness is None else nearness == 1


def _same_expression(reply: str, gold: str) -> bool | None:
    def bare(latex: str) -> str:
        return re.sub(r"(?<!\\)(?:\$|\\[()\[\]])|\*\*$", "", latex.removesuffix(".")).strip()

    text = after_thought(reply)
    # Several boxes in a row are a set, which is right only if the gold answer is that set.
    gold, answer = bare(gold), ", ".join(map(bare, marked_answers(text) or stated_answers(text)))
    words = _as_words(gold)
    if words and not re.fullmatch(r"\\[a-z]+", answer):  # "pi" is still \pi
        return _as_words(answer) == words
    return are_equal(_without_unit(gold), _without_unit(answer))


def _as_words(latex: str) -> list[list[str]] | None:
    """The words of a text answer, or `None` for mathematics. Letters without a vowel, as in xy, count as a product.

    Words are compared here because math-verify would read them as products of their letters, in any order.
    """
    text = without_text_commands(latex).strip(" *.!")
    is_product = len(text) < 2 or re.fullmatch(r"(?:(?![aeiou])[a-z ,])+|\w(?:[ ,]+\w)*", text)
    if is_product or not re.fullmatch(r"(?:[^\W\d_]|[ ,']|(?<=\w\w)-(?=\w\w))+", text):
        return None
    return sorted(item.casefold().split() for item in text.split(","))


def _without_unit(latex: str) -> str:
    """Drop the unit from an answer such as "3 apples", which math-verify would read as a product."""
    match = re.fullmatch(r"([^a-zA-Z]*\d)\s+(?=\w*[aeiou])[a-zA-Z]{3}.*", with_scales(latex))
    return match[1] if match and as_quantity(latex) is not None else with_scales(latex)


def _same_letter(reply: str, gold: str) -> bool | None:
    wanted = re.fullmatch(r"\(?([A-J])(?:[).:](?:\s.*)?)?", gold.upper())
    return final_letter(after_thought(reply)) == wanted[1] if wanted else None


def _reasoned(reply: str, gold: str) -> float | None:
    is_right = _same_expression(reply, gold)
    if is_right is None:
        return None
    tagged = ANSWER_TAGS.findall(after_thought(reply))
    tenths = 2 if ONE_THOUGHT.fullmatch(reply) else 0
    if len(tagged) == 1 and tagged[0].strip():
        tenths += 8 if is_right else 2
    elif not tagged and is_right:
        tenths += 4
    return tenths / 10


def _same_short_answer(reply: str, gold: str) -> bool | None:
    def words(text: str) -> list[str]:
        found = re.findall(r"(?<!\w)-?\d+(?:\.\d+)?(?!\w)|\w+", text.casefold()) or text.split()
        return [word for word in found if word not in ("a", "an", "the")] or found

    if as_number(gold) is not None:
        return _same_number(reply, gold)
    text = after_thought(reply)
    answers, quantity = marked_answers(text) or stated_answers(text) or [text], as_quantity(gold)
    # "3" answers "3 cats", and "3 dogs" does not.
    return all(
        words(given) == words(gold) or (quantity is not None and as_number(given) == quantity) for given in answers
    )
