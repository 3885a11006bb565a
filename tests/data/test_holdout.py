import random

import pytest
import xxhash

from trl_ext import InputError
from trl_ext.data import load_dataset
from trl_ext.data.audit import audit
from trl_ext.data.examples import Reader
from trl_ext.data.holdout import hold_out, prompt_key
from trl_ext.data.problems import BadRows


def chat(*questions):
    turns = [({"role": "user", "content": text}, {"role": "assistant", "content": "Yes."}) for text in questions]
    return {"messages": [message for turn in turns for message in turn]}


def split(rows, share, seed=0):
    reader = Reader("sft")
    (train,), (test,) = hold_out([load_dataset(rows)], reader, share, seed)
    train, test = ([row.values for row in reader.read(part, BadRows())] for part in (train, test))
    assert len(train) + len(test) == len(rows)
    assert not set(map(prompt_key, train)) & set(map(prompt_key, test))
    return test


@pytest.mark.parametrize("greetings", [["Hi"], ["Hi", "Hello"]])
def test_chats_that_open_with_a_greeting_are_split_as_asked(greetings):
    rows = [chat(greetings[number % len(greetings)], f"Is {number} prime?") for number in range(200)]
    assert len(split(rows, 0.05)) == 10
    assert len(split(rows[:20], 0.1)) == 2
    assert split(rows, 0.05) != split(rows, 0.05, seed=1)


@pytest.mark.parametrize("seed", range(20))
def test_a_split_has_its_size_whatever_prompts_repeat(seed):
    rng = random.Random(seed)
    rows = [chat(f"Is {number} prime?") for number in range(60)] + [chat("Go on.")] * rng.randint(20, 140)
    wanted = (share := rng.choice([0.05, 0.1, 0.2])) * len(rows)
    assert abs(len(split(rows, share, seed)) - wanted) <= max(4, wanted / 10)


def test_conversations_stay_with_their_first_question_in_the_order_that_saved_runs_rely_on():
    questions = [f"is {number} prime?" for number in range(50)]
    rows = [chat(question, then) for question in questions for then in ("Why?", "Sure?")]
    lowest = sorted(questions, key=lambda text: xxhash.xxh3_64_intdigest(text.encode(), 42))[:5]
    assert split(rows, 0.1, 42) == [row for row in rows if row["messages"][0]["content"] in lowest]


def test_an_earlier_turn_of_a_conversation_counts_as_trained():
    rows = load_dataset([chat("Hi", "Is 8 prime?"), chat("Is 7 prime?", "Why?")])
    report = audit(rows, "sft", evaluation=load_dataset([chat("Is 7 prime?"), chat("Hi", "Is 9 prime?")]))
    assert report["also_in_evaluation"] == {"count": 1, "examples": ["dataset, row 2"]}


def test_a_size_that_no_split_has_is_refused():
    rows = [chat("Hi"), chat("Hello")] * 100
    with pytest.raises(InputError, match="10 of 200 rows.*has 100. Set `eval_split` to 0.5"):
        split(rows, 0.05)
    assert len(split(rows, 0.5)) == 100


def test_a_conversation_and_the_prompt_of_its_last_answer_are_one_prompt():
    row = chat("Hi", "Is 7 prime?")
    assert prompt_key(row) == prompt_key({"prompt": row["messages"][:-1]}) != prompt_key(chat("Hi", "Is 8 prime?"))
