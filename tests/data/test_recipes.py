"""Each recipe, on rows written here in the real data set's schema."""

import json

import pytest

from trl_ext import InputError
from trl_ext.boxed import last_boxed
from trl_ext.data.recipes import prepare_recipe


def prepared(name, rows, folder, **options):
    (folder / "rows.json").write_text(json.dumps(rows), encoding="utf-8")
    splits = prepare_recipe(name, folder / "out", str(folder / "rows.json"), **options)
    texts = {split: (folder / "out" / f"{split}.jsonl").read_text(encoding="utf-8") for split in splits}
    return {split: [json.loads(line) for line in text.splitlines()] for split, text in texts.items()}


def question(row):
    return row["prompt"][0]["content"]


def test_gsm8k(tmp_path):
    (row,) = prepared("gsm8k", [{"question": "How many?", "answer": "600*2=<<600*2=1200>>1200\n#### 1,200"}], tmp_path)[
        "train"
    ]
    assert row["answer"] == "1200" and question(row).startswith("How many?") and "1200" not in question(row)


def test_math_keeps_the_levels_asked_for(tmp_path):
    rows = [
        {"problem": f"P{n}", "level": f"Level {n}", "type": "Algebra", "solution": f"So $\\boxed{{{n}}}$."}
        for n in "135?"
    ]
    assert [row["answer"] for row in prepared("math", rows, tmp_path, levels=[3, 5])["train"]] == ["3", "5"]
    assert len(prepared("math", rows, tmp_path)["train"]) == 4


@pytest.mark.parametrize(
    ("solution", "answer"),
    [
        (r"\boxed{1} or \boxed{\frac{1}{2}}.", r"\frac{1}{2}"),
        (r"$\boxed 9$", "9"),
        (r"\fbox{\{1\right.}", r"\{1\right."),
    ],
)
def test_the_last_box_is_the_answer(solution, answer):
    assert last_boxed(solution) == answer


def test_mbpp_shows_the_functions_name(tmp_path):
    tests = ["assert twice(1) == 2", "assert twice(0) == 0"]
    raw = {"task_id": 1, "text": "Double it.", "code": "...", "test_list": tests, "test_setup_code": "import math"}
    (row,) = prepared("mbpp", [raw], tmp_path)["train"]
    assert (
        row["answer"].splitlines() == ["import math", *tests]
        and tests[0] in question(row)
        and tests[1] not in question(row)
    )


def test_ultrafeedback_pairs_the_best_with_the_worst(tmp_path):
    completions = [{"model": "m", "response": f"r{score}", "overall_score": score} for score in (5.0, 9.0, 2.0)]
    splits = prepared(
        "ultrafeedback",
        [{"source": "s", "instruction": f"I{n}", "completions": completions} for n in range(40)],
        tmp_path,
    )
    assert (len(splits["train"]), len(splits["test"])) == (38, 2)
    assert [splits["test"][0][side][0]["content"] for side in ("chosen", "rejected")] == ["r9.0", "r2.0"]


def test_openr1_math(tmp_path):
    rows = [{"problem": f"P{n}", "solution": "s", "answer": f"0{n}", "problem_type": "Algebra"} for n in range(20)]
    (row,) = prepared("openr1-math", rows, tmp_path)["test"]
    assert question(row).startswith(f"P{row['answer'][1:]}\n") and "<answer>" in question(row)


def test_gpqa_is_shuffled_by_its_seed(tmp_path):
    choices = {"Correct Answer": "right\n"} | {f"Incorrect Answer {n}": f"wrong {n}" for n in (1, 2, 3)}
    rows = [{"Question": f"Q{n}", **choices} for n in range(40)]
    first, again, other = (prepared("gpqa", rows, tmp_path, seed=seed) for seed in (0, 0, 1))
    assert first == again != other and len(first["test"]) == 4
    assert all(f"\n{row['answer']}. right\n" in question(row) for row in first["train"])
    assert {row["answer"] for row in first["train"]} == set("ABCD")


def test_another_schema_is_named_and_nothing_is_written(tmp_path):
    with pytest.raises(InputError, match="row 1: `answer` is missing; the columns are `text`"):
        prepared("gsm8k", [{"text": "t"}], tmp_path)
    assert not list((tmp_path / "out").iterdir())
