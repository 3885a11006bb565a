import pytest

from tests.reading import checked, examples, read
from tests.text import INPUTS, assistant, user
from trl_ext import InputError
from trl_ext.data import load_dataset
from trl_ext.data.examples import guess_task
from trl_ext.data.problems import RowError

PLAIN = {"prompt": "q", "completion": "a"}
CHAT = {"prompt": [user("q")], "completion": [assistant("a")]}
PAIR = {"prompt": [user("q")], "chosen": [assistant("a")], "rejected": [assistant("b")]}
SYSTEM = {"role": "system", "content": "s"}


@pytest.mark.parametrize(
    ("row", "task", "want"),
    [
        ({"question": "q", "answer": "a"}, "sft", PLAIN),
        ({"Input": "q", "Output": "a"}, "sft", PLAIN),
        ({"messages": [user("q")], "response": "a"}, "sft", CHAT),
        ({"instruction": "q", "context": "c", "response": "a"}, "sft", {"messages": [user("q\n\nc"), assistant("a")]}),
        ({"instruction": "q", "input": "", "chosen": "a", "rejected": "b"}, "preference", PAIR),
        (
            {"system": "s", "question": "q", "chosen": "a", "rejected": "b"},
            "preference",
            PAIR | {"prompt": [SYSTEM, user("q")]},
        ),
        ({"chosen": "Human: q\n\nAssistant: a", "rejected": "Human: q\n\nAssistant: b"}, "preference", PAIR),
        ({"prompt": [user("q")], "responses": ["c", "b", "a"], "scores": [2, 1, "3"]}, "preference", PAIR),
        ({"messages": [user("q"), assistant("a")], "label": False}, "unpaired", CHAT | {"label": False}),
        ({"prompt": "q", "answer": "007"}, "prompt", {"prompt": "q", "answer": "007"}),
        ({"text": "t", "label": 3}, "text", {"text": "t"}),
    ],
)
def test_layouts_and_their_tasks_are_recognised(row, task, want):
    assert guess_task(load_dataset([row])) == task
    assert checked(row, task) == want


def test_sharegpt_tool_turns():
    turns = [
        ("human", "q"),
        ("function_call", '{"name": "f", "arguments": {"x": 1}}'),
        ("observation", "2"),
        ("gpt", "a"),
    ]
    row = {"conversations": [{"from": who, "value": text} for who, text in turns], "tools": '[{"name": "f"}]'}
    call = {"type": "function", "function": {"name": "f", "arguments": {"x": 1}}}
    messages = [user("q"), assistant("", tool_calls=[call]), {"role": "tool", "content": "2"}, assistant("a")]
    assert checked(row, "sft") == {"messages": messages, "tools": [{"name": "f"}]}


def test_labels_as_people_type_them():
    typed = [True, "TRUE", " Yes", 1, "1", 1.0, False, "false", "No", 0, "0", -1]
    assert [row["label"] for row in examples([PLAIN | {"label": label} for label in typed], "unpaired")] == [
        True
    ] * 6 + [False] * 6
    for label in ("maybe", 0.5, 2, ""):
        with pytest.raises(RowError, match="`label`"):
            checked(PLAIN | {"label": label}, "unpaired")


@pytest.mark.parametrize(
    ("row", "columns"),
    [
        ({"question": "q", "input": "x", "answer": "a"}, "prompt=question"),
        ({"question": "q", "context": "x", "answer": "a"}, "prompt=question"),
        ({"prompt": "q", "output": "x", "answer": "a"}, "completion=answer"),
        ({"Frage": "q", "Antwort, kurz": "a", "prompt": "x"}, "prompt=Frage,completion=Antwort, kurz"),
    ],
)
def test_an_unclear_row_says_how_to_settle_it(row, columns):
    with pytest.raises(RowError, match="--columns"):
        checked(row, "sft")
    assert checked(row, "sft", columns=columns) == PLAIN


def test_wrong_mappings_are_named():
    with pytest.raises(InputError, match="Did you mean `prompt`"):
        load_dataset([PLAIN], columns="promt=Frage")
    with pytest.raises(RowError, match="no column `Frage`.*`prompt`, `completion`"):
        checked(PLAIN, "sft", columns={"prompt": "Frage"})
    with pytest.raises(RowError, match="`rejected` is missing.*`prompt`, `chosen`"):
        read(INPUTS / "bad_pref_missing_column.csv", "preference")


def test_plain_rows_as_chat():
    assert checked(PLAIN, "sft", as_chat=True) == CHAT


def test_an_answer_that_looks_like_json_stays_text():
    row = {"prompt": "q", "completion": '{"value": 3}'}
    assert checked(row, "sft") == row


def test_other_columns_travel_on():
    row = read(INPUTS / "prompt_chat_verl.parquet", "prompt")[5]
    assert (row.columns["data_source"], row.columns["extra_info"]["index"]) == ("local/arithmetic", 5)


def test_pairs_become_unpaired_rows():
    assert examples([PAIR], "unpaired") == [
        CHAT | {"label": True},
        CHAT | {"completion": [assistant("b")], "label": False},
    ]


def test_scored_rows_become_pairs():
    rows = [
        {"prompt": p, "response": a, "score": s}
        for p, a, s in [("q", "b", 1), ("r", "x", 0), ("q", "c", 2), ("r", "y", 0.5), ("q", "a", "10")]
    ]
    assert examples(rows, "preference") == [
        {"prompt": "q", "chosen": "a", "rejected": "b"},
        {"prompt": "r", "chosen": "y", "rejected": "x"},
    ]
    with pytest.raises(RowError, match="row 2.*no other answer"):
        read(rows[:3], "preference")


def test_an_empty_instruction_cannot_train():
    with pytest.raises(RowError, match="every question is empty"):
        checked({"instruction": "", "input": "", "output": "a"}, "sft")
