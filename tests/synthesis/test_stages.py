import json
import random
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import pytest

from tests.commands import read_jsonl, write_jsonl
from tests.synthesis.documents import PAGES, write_pdf
from tests.synthesis.teaching import classroom, drafting, dropped, fields_of, make, reply, teacher
from trl_ext import InputError
from trl_ext.synthesis import Drop, SynthConfig
from trl_ext.synthesis.answers import are_same
from trl_ext.synthesis.near import NearIndex
from trl_ext.synthesis.replies import read_object

LONG = (
    "A farmer has twelve sheep and buys thirty more at the spring market in town, so how many sheep does he have now?"
)


def through(endpoint, folder, stages, *pairs, **options):
    return make(endpoint, folder, stages=[drafting(*pairs), *stages], rows=len(pairs), **options)


def test_exact_and_near_repeats_go(endpoint, tmp_path):
    questions = ["What is 1 plus 2?", "what is 1 plus 2", "What is 1 plus 3?", LONG, LONG.replace("now", "today")]
    record, rows = through(endpoint, tmp_path, ["deduplicate"], *((question, "x") for question in questions))
    assert dropped(record) == {"it repeats an earlier question": 1, "it nearly repeats an earlier question": 1}
    assert len(rows) == 3 and len(read_jsonl(tmp_path / "out" / "dropped.jsonl")) == 2


def test_the_index_finds_what_comparing_all_pairs_finds():
    rng, index = random.Random(0), NearIndex()
    texts = [[f"w{rng.randrange(5000)}" for _ in range(30)] for _ in range(300)]
    for words in texts:
        index.add(" ".join(words))
    for words in texts:
        other = [*words[:10], "new", *words[11:]]
        first, second = ({*terms, *pairwise(terms)} for terms in (words, other))
        assert index.similarity(" ".join(other)) == len(first & second) / len(first | second)


def test_rows_that_overlap_the_evaluation_data_go(endpoint, tmp_path):
    (held_out := tmp_path / "data").mkdir()
    for split, questions in (("train", ["What is 1 plus 2?"]), ("test", [LONG, "Why is it so?\n\nEnd with a number."])):
        write_jsonl(held_out / f"{split}.jsonl", [{"question": question, "answer": "1"} for question in questions])
    quoting = f"{LONG[:80]}, and then {' '.join(map(str, range(40)))}"
    pairs = [("Why is it so", "x"), (quoting, "x"), ("What is 1 plus 2?", "x")]
    _, rows = through(endpoint, tmp_path, ["decontaminate"], *pairs, eval_file=str(held_out))
    assert [row["question"] for row in rows] == ["What is 1 plus 2?"]


def test_an_answer_must_rest_on_its_passage(endpoint, tmp_path):
    endpoint.reply = lambda request: '{"supported": false}' if "Never" in request.text else teacher(request)
    answers = [
        "Every 300 hours.",
        "Every 500 hours.",
        "Whenever winter begins.",
        "Never use fresh oil.",
        "The passage says 300.",
    ]
    options = {"documents": [write_pdf(tmp_path / "a.pdf", PAGES[:1])], "answer_tag": None}
    record, rows = through(
        endpoint, tmp_path, ["ground"], *(("When does it need oil?", answer) for answer in answers), **options
    )
    assert [row["answer"] for row in rows] == answers[:1] and list(dropped(record).values()) == [1] * 4


def test_the_majority_mends_a_draft_and_a_split_vote_drops_it(endpoint, tmp_path):
    def voter(request):
        if "plus 9?" in request.text:
            return reply(fields_of(request), request.body["seed"])
        return reply(fields_of(request), "1,000.0") if "plus 999" in request.text else teacher(request)

    endpoint.reply = voter
    pairs = [("What is 1 plus 2?", "#### 4"), ("What is 1 plus 9?", "#### 10"), ("What is 1 plus 999?", "#### 1000")]
    record, rows = through(endpoint, tmp_path, ["vote"], *pairs)
    assert {row["answer"]: row["agreement"] for row in rows} == {"Add them.\n\n#### 3": 0.8, "#### 1000": 1.0}
    assert dropped(record) == {"the teacher's answers disagree": 1}
    assert len(through(endpoint, tmp_path, [{"vote": {"min_agreement": 1}}], *pairs)[1]) == 1


@pytest.mark.parametrize(
    ("number", "same", "others"),
    [
        ("2", ["2.0", "$2", "2 apples", "x = 2"], ["2x", "2 million", "x > 2", "√2"]),
        ("0.0001", ["0.00010"], ["0.0009"]),
    ],
)
def test_a_number_is_not_whatever_holds_it(number, same, others):
    job = SimpleNamespace(config=SynthConfig(task="Add.", output_dir="out", match="exact"))
    assert [answer for answer in same + others if are_same(job, "", number, answer)] == same


def worded_vote(endpoint, folder, match, drafted, voted):
    def voter(request):
        if "agree" in (fields := fields_of(request)):
            return json.dumps({"agree": request.text.count("oil") == 2})
        return reply(fields, voted) if fields == ("answer",) else teacher(request)

    endpoint.reply = voter
    return through(endpoint, folder, ["vote"], ("What is due?", drafted), match=match, answer_tag=None)[1][0][
        "agreement"
    ]


@pytest.mark.parametrize("match", ["judge", pytest.param("embedding", marks=pytest.mark.real_model)])
def test_other_words_may_be_the_same_answer(endpoint, tmp_path, match):
    said = "You must change the oil of the pump."
    assert worded_vote(endpoint, tmp_path / "a", match, said, "The pump's oil must be changed.") == 1
    assert worded_vote(endpoint, tmp_path / "b", match, said, "Paint the fence.") == 0.8
    assert worded_vote(endpoint, tmp_path / "c", "exact", said, "The pump's oil must be changed.") == 0.8


@pytest.mark.real_model
def test_embeddings_do_not_blur_numbers(endpoint, tmp_path):
    assert worded_vote(endpoint, tmp_path, "embedding", "Pay it within 30 days.", "Pay it within 60 days.") == 0.8


def test_rows_are_sorted_by_difficulty_rewritten_and_voted_on_again(endpoint, tmp_path):
    endpoint.reply, student = classroom, {"student": "small", "student_url": endpoint.url, "test_share": 0}
    pairs = [(f"What is {first} plus 1?", f"#### {first + 1}") for first in (2, 40, 500)]
    _, rows = through(endpoint, tmp_path, ["difficulty"], *pairs, **student)
    assert {row["answer"]: row["difficulty"] for row in rows} == {
        "#### 3": "solved",
        "#### 41": "learnable",
        "#### 501": "unsolved",
    }
    (pair,) = read_jsonl(tmp_path / "out" / "preference" / "train.jsonl")
    assert [pair[side][0]["content"] for side in ("chosen", "rejected")] == ["#### 41", "#### 42"]

    record, rows = through(endpoint, tmp_path, ["difficulty", "rewrite", "vote", "difficulty"], *pairs, **student)
    assert {row.get("rewritten"): row["answer"][-2:] for row in rows} == {"harder": "25", None: "41", "easier": "75"}
    assert record["levels"] == {"learnable": 3}


def test_a_translation_must_keep_the_final_answer(endpoint, tmp_path):
    def translator(request):
        if "translation" not in fields_of(request):
            return teacher(request)
        text = request.text.split('"""')[1].strip().replace("What is", "Was ist").replace("#### 4", "#### 5")
        return json.dumps({"translation": text})

    endpoint.reply = translator
    pairs = ("What is 1 plus 2?", "#### 3"), ("What is 1 plus 3?", "#### 4")
    record, rows = through(endpoint, tmp_path, ["translate"], *pairs, language="German")
    assert [row["question"] for row in rows] == ["Was ist 1 plus 2?"]
    assert dropped(record) == {"its translation changed the final answer": 1}


def polite(sample, job):
    if not job.write(f"Is this polite? {sample.question}", {"polite": bool})["polite"]:
        raise Drop("it is rude")
    return replace(sample, extra={"polite": True})


def test_a_users_stage_may_ask_the_teacher(endpoint, tmp_path):
    endpoint.reply = lambda request: '{"polite": "no"}' if "fool" in request.text else teacher(request)
    record, rows = through(endpoint, tmp_path, [f"{__file__}:polite"], ("Why, fool?", "x"), ("Why, please?", "x"))
    assert [row["extra"] for row in rows] == [{"polite": True}]
    assert record["stages"][-1] == {"name": "polite", "kept": 1, "dropped": {"it is rude": 1}}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"stages": ["vot"]}, "mean `vote`"),
        ({"stages": [{"vote": {"n": 3}}]}, "no option `n`"),
        ({"stages": [{"vote": {"votes": "3"}}]}, "type int"),
        ({"stages": ["ground"]}, "needs `documents`"),
        ({"stages": [], "language": "German"}, "no use without `translate`"),
        ({"chunk_size": 500}, "needs `documents`"),
        ({"documents": ["nowhere.pdf"]}, "no file or folder"),
        ({"documents": ["a"], "images": ["b"]}, "one source"),
    ],
)
def test_a_wrong_config_costs_no_call(endpoint, tmp_path, options, words):
    with pytest.raises(InputError, match=words):
        make(endpoint, tmp_path, **options)
    assert not endpoint.requests


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ('Sure!\n```json\n{"answer": "a"}\n```', "a"),
        ('<think>{"answer": "no"}</think>{"other": 1} {"answer": 2}', "2"),
        (r'{"answer": "\frac{1}{2} \sqrt{x}"}', r"\frac{1}{2} \sqrt{x}"),
        (r'{"answer": "2 \times 3 \neq 5\nright"}', "2 \\times 3 \\neq 5\nright"),
        ('{"answer": "two\nlines"}', "two\nlines"),
        ('{"answer": "cut', None),
        ('{"answer": "..."}', None),
        ('{"answer": {"a": 1}}', None),
    ],
)
def test_a_reply_is_read_or_not_at_all(text, answer):
    assert read_object(text, {"answer": str}) == (answer and {"answer": answer})
