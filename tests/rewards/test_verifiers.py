import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.rewards.scoring import score
from tests.text import assistant
from trl_ext import rewards
from trl_ext.rewards.calling import rewards_with_unread_answers
from trl_ext.rewards.maths import Comparer

CASES = {
    "gsm8k": [
        ("3 + 15 = 18\n#### 18", "18", 1),
        ("#### 18\nThat took 3 steps.", "It is 9 * 2.\n#### 18", 1),
        ("#### 17\nNot 18.", 18, 0),
        ("#### $1,800.00", "1,800", 1),
        ("#### 9 * 2 = 18", 18, 1),
        (r"\boxed{\$1{,}800}", 1800, 1),
        (r"\boxed{\frac{1}{2}}", 0.5, 1),
        (r"\boxed{18 \text{ cm}^2}", 18, 1),
        (r"\boxed{\sqrt{18}}", 18, 0),
        ("#### 0.00002", 2e-5, 1),
        ("#### 0", 0, 1),
        ("#### -18", 18, 0),
        ("It falls to -18.", -18, 1),
        ("20-2 leaves 18 eggs.", 18, 1),
        ("The answer is 18 dollars for 9 eggs.", 18, 1),
        ("The answer is 9 * 2 = 18.", 18, 1),
        ("#### Step 3\nSo she has 18.", 18, 1),
        ("#### 18\n\\boxed{18.0}", 18, 1),
        ("\\boxed{17} is wrong, so \\boxed{18}", 18, 1),
        ("#### 1/0", 18, 0),
        ("<think>#### 18", 18, 0),
        ("<think>#### 17</think>It is 18.", 18, 1),
        ("", 18, 0),
        (r"\boxed{\frac{-1}{2}}", -0.5, 1),
        (r"\boxed{\dfrac{1}{-2}}", "-1/2", 1),
        (r"\boxed{-\frac12}", -0.5, 1),
        (r"\boxed{-\frac{-1}{2}}", -0.5, 0),
        (r"\boxed{1\frac{1}{2}}", 1.5, 1),
        (r"\boxed{1\frac{1}{2}}", 5.5, 0),
        ("#### -2 1/4", -2.25, 1),
        (r"\boxed{1.5 \times 10^{3}}", 1500, 1),
        ("#### 0.00002", "2e-5", 1),
        ("#### 0", "0.000005", 0),
        ("#### $-5", "-€5", 1),
        ("#### 3", "3 apples", 1),
        ("#### 4", "3 apples", 0),
        ("#### 12.5", "$12.50 per hour.", 1),
        ("#### 60", r"60 \text{ km/h}", 1),
        ("#### 3", "x = 3", 1),
        ("#### 3", "She has 1 + 2. The answer is 3 apples.", 1),
        ("#### 2,500,000", "$2.5 million", 1),
        ("#### 2.5", "$2.5 million", 0),
        ("It is 2.5 million.", 2500000, 1),
        ("#### 3", "3 apples and 2 pears", None),
        ("#### 3", "3 or more", None),
        ("#### 2", "2x", None),
        ("#### 2", r"2\pi", None),
        ("#### 18", "eighteen", None),
        ("#### 18", None, None),
    ],
    "math": [
        (r"\boxed{2}", r"2\sqrt{2}", 0),
        (r"\boxed{\sqrt{8}}", r"2\sqrt{2}", 1),
        (r"So $\boxed{\frac{2}{4}}$.", "$0.5$", 1),
        (r"\boxed{(x+1)^2}", r"We get $\boxed{x^2+2x+1}$.", 1),
        ("#### 1/2", r"\frac12", 1),
        (r"The answer is $\frac{1}{2}$.", 0.5, 1),
        (r"\boxed{2} and \boxed{1}", "1, 2", 1),
        (r"\boxed{\frac{1}{2}", "0.5", 0),
        (r"\boxed{1}", r"\frac{1}{", None),
        (r"\boxed{on}", "no", 0),
        (r"\boxed{\text{No}}", "no", 1),
        ("The answer is silent.", r"\text{listen}", 0),
        (r"\boxed{CBA}", "ABC", 0),
        (r"\boxed{Bob, Alice}", "Alice, Bob", 1),
        (r"\boxed{yx}", "xy", 1),
        (r"\boxed{b+a}", "a+b", 1),
        (r"\boxed{3}", "3 apples", 1),
        ("The answer is 3 apples.", 3, 1),
        (r"\boxed{2}", "2 xy", 0),
    ],
    "soft_math": [("#### 100", 100, 1), ("#### -91", -100, 0.5), ("#### 111", 100, 0.2), ("no", 1, 0), ("1", 0, 0.2)],
    "mcqa": [
        ("A is too low, so the answer is (C).", "C", 1),
        ("**Answer:** c", "C", 1),
        ("Answer: B. A cell has one.", "b", 1),
        ("Answer: A because B is false", "A", 1),
        (r"\boxed{\text{D}}", "(D)", 1),
        ("I think B. A cell has one.", "B", 1),
        ("The answer is a mystery", "A", 0),
        ("The answer is Carbon", "C", 0),
        ("Answer: B", "C", 0),
        ("Answer: B", "B) Boron", 1),
        ("[THINK]Answer: B", "B", 0),
        ("<seed:think>Answer: A</seed:think>B", "B", 1),
        ("Answer: B", "Boron", None),
    ],
    "reasoning": [
        ("<think>sum</think><answer>4</answer>", 4, 1),
        ("<thought>sum</thought>\n<answer>\\boxed{8/2}</answer>", 4, 1),
        ("<think>sum</think><answer>5</answer>", 4, 0.4),
        ("<think>sum</think>\\boxed{4}", 4, 0.6),
        ("<think> </think><answer>4</answer>", 4, 0.8),
        ("<think>a</think><think>b</think>", 4, 0),
        ("<think>sum</think><answer>5</answer> no <answer>4</answer>", 4, 0.2),
        ("sum</think>4", 4, 0),
    ],
    "multimodal": [
        ("Red.", "red", 1),
        ("I see it. The answer is a red square.", "Red square", 1),
        ("The tone is at 440.0 Hz", "440", 1),
        ("red, green or blue", "red", 0),
        ("bored", "red", 0),
        ("3", "3 cats", 1),
        ("3 dogs", "3 cats", 0),
        ("5 degrees", "-5 degrees", 0),
        ("I see the image and hear the audio", "red", 0),
    ],
    "format": [
        ("It is a long enough first paragraph, surely.\n\nAnd here is more.", None, 1),
        ("I am short.", None, 0.25),
        ("Hi" + " " * 60 + "\n\n", None, 0.5),
        (" \n\n", None, 0),
    ],
}


@pytest.mark.parametrize(("name", "text", "gold", "wanted"), [(name, *case) for name in CASES for case in CASES[name]])
def test_scores(name, text, gold, wanted):
    assert score(name, [text], answer=[gold]) == score(name, [[assistant(text)]], answer=[gold]) == [wanted]


@pytest.mark.parametrize("name", ["gsm8k", "math", "soft_math", "multimodal", "mcqa"])
@pytest.mark.parametrize("between", [" ", ", ", " or ", "\n"])
def test_a_list_of_guesses_earns_nothing(name, between):
    guesses = list("ABCD") if name == "mcqa" else ["16", "17", "18"]
    forms = ["%s", "#### %s", r"\boxed{%s}", "The answer is %s.", "<answer>%s</answer>"]
    nested = [r"#### \boxed{%s}", r"<answer>\boxed{%s}</answer>"]
    texts = [between.join(form % guess for guess in guesses) for form in forms + nested]
    texts += [form % between.join(guesses) for form in forms if between != "\n"]
    for gold in guesses:
        assert score(name, texts, answer=[gold] * len(texts)) == [0] * len(texts)


@pytest.mark.parametrize(
    "piece", ["1, ", "#### 1\n", "\\boxed{", "\\boxed{1}", "<answer>", "answer: ", " ", "9", "<think>"]
)
def test_a_long_loop_is_scored_quickly(piece):
    began = time.process_time()
    for name, gold in {"gsm8k": 2, "mcqa": "B"}.items():
        assert score(name, [piece * 4000], answer=[gold]) == [0]
    assert time.process_time() - began < 2


def test_gold_answers_that_cannot_be_read_are_named_once(caplog):
    rewards_with_unread_answers.clear()
    for _ in range(2):
        assert score("gsm8k", ["3"] * 3, answer=["3", None, "three"]) == [1, None, None]
    assert caplog.text.count("no score to 1 of these 3 completions, as `answer` must be one number") == 1
    assert "'three'" in caplog.text


def test_the_prompt_may_open_the_thought():
    context = {"prompt_texts": ["assistant\n<think>\n"] * 2}
    assert score("reasoning", ["sum</think>4", "\\boxed{4}"], context=context, answer=[4, 4]) == [0.2, 0]


def test_only_the_models_last_turn_counts():
    turns = [assistant("#### 5"), assistant("#### 4", reasoning_content="sum"), {"role": "tool", "content": "#### 6"}]
    assert [score("reasoning", [turns], answer=[gold]) for gold in (4, 5, 6)] == [[0.6], [0.2], [0.2]]


def test_maths_works_from_threads():
    def check(number):
        return rewards.math(prompts=["q"], completions=[rf"\boxed{{{number}}}"], answer=["2"])

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(check, [1, 2, 3])) == [[0], [1], [0]]


def test_endless_arithmetic_is_wrong_and_leaves_the_next_answer_alone():
    are_equal, began = Comparer(seconds=1), time.monotonic()
    assert are_equal("2", "9^{9^{9^9}}") is False
    assert time.monotonic() - began < 30
    assert are_equal("2", "2") is True
    are_equal.close()
