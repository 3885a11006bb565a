"""`eval RUN` with no data measures exactly the rows that the run held out."""

import shutil
import tarfile
from pathlib import Path

import pytest

from tests.commands import fails, read_jsonl, run, write_jsonl
from tests.text import make_rows
from tests.training import StopAt, trained
from trl_ext import InputError, SFTConfig, SFTTrainer
from trl_ext.data import load_dataset, mix
from trl_ext.data.portions import with_columns
from trl_ext.runs.held_out_rows import HELD_OUT_ROWS, find_held_out

FAST = ("--max_new_tokens", 3, "--precision", "float32")


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "project/data").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "project")
    write_jsonl(Path("data/train.jsonl"), make_rows("completion", 12))
    write_jsonl(Path("data/test.jsonl"), make_rows("completion", 3, seed=1))


@pytest.fixture
def train(tiny):
    def train(data, method="SFT", **options):
        trainer = trained(method, "run", data, model=tiny, max_steps=1, **options)
        trainer.save_model()
        return trainer

    return train


def measured(capsys, folder="run"):
    assert run(capsys, "eval", folder, *FAST)["known_held_out"]
    return read_jsonl(Path(folder, "evaluation/rows.jsonl"))


def prompts(rows):
    return [row["prompt"] for row in rows]


def test_the_rows_of_eval_split_are_found_until_they_change(train, capsys, monkeypatch):
    trainer, rows = train("data/train.jsonl", eval_split=0.25), read_jsonl(Path("data/train.jsonl"))
    held = [trainer.processing_class.decode(tokens) for tokens in trainer.eval_dataset["input_ids"]]
    wanted = [row for row in rows if f"{row['prompt']}{row['completion']}<|im_end|>" in held]
    assert len(wanted) == 3 and wanted[0]["prompt"] not in Path("run", HELD_OUT_ROWS).read_text(encoding="utf-8")
    write_jsonl(Path("data/train.jsonl"), rows + make_rows("completion", seed=7))
    monkeypatch.chdir("..")
    assert prompts(measured(capsys, "project/run")) == prompts(wanted)
    wanted[0]["completion"] = " yes"
    write_jsonl(Path("project/data/train.jsonl"), rows)
    assert "has changed since the run held rows of it out" in fails(capsys, "eval", "project/run")
    Path("project/data/train.jsonl").unlink()
    assert "cannot be opened" in fails(capsys, "eval", "project/run")


@pytest.mark.jobs
@pytest.mark.parametrize("flags", [(), ("--do_eval",), ("--eval_dataset_name", "data/test.jsonl")])
def test_a_commands_test_rows_are_found_after_the_project_has_moved(flags, tiny, capsys, monkeypatch, tmp_path):
    options = "--dataset_name", "data", "--output_dir", "run", "--max_steps", 1, "--bf16", False
    run(capsys, "sft", "--model_name_or_path", tiny, *options, *flags)
    monkeypatch.chdir(shutil.move(tmp_path / "project", tmp_path / "moved"))
    assert prompts(measured(capsys)) == prompts(make_rows("completion", 3, seed=1))


@pytest.mark.jobs
def test_a_mixture_of_layouts_in_a_stopped_run(tiny, capsys):
    rows = [{"Frage": it["prompt"], "Antwort": it["completion"], "n": 1} for it in make_rows("completion", 12, seed=3)]
    other = load_dataset(write_jsonl(Path("other.jsonl"), rows), columns="prompt=Frage,completion=Antwort")
    data = mix(["data/train.jsonl", with_columns(other, ["Frage", "Antwort"])])
    options = {"eval_split": 0.5, "save_strategy": "steps", "save_steps": 1, "max_steps": 3, "callbacks": [StopAt(1)]}
    trainer = trained("SFT", "run", data, model=tiny, **options)
    found = measured(capsys)
    assert len(found) == len(trainer.eval_dataset) == 12
    assert {Path(row["row"].partition(",")[0]).name for row in found} == {"train.jsonl", "other.jsonl"}


@pytest.mark.jobs
def test_rows_are_read_as_the_rest_of_their_file_made_them(train, capsys):
    rows = make_rows("completion", 12)
    write_jsonl(Path("chats.jsonl"), [*rows[:-1], rows[-1] | {"system": "Be kind."}])
    train("chats.jsonl", eval_split=0.25)
    assert [[turn["role"] for turn in prompt] for prompt in prompts(measured(capsys))] == [["user"]] * 3


@pytest.mark.jobs
def test_scored_answers_are_measured_as_the_run_read_them(train, capsys):
    write_jsonl(Path("scored.jsonl"), make_rows("chat_scored", 16))
    trainer = train("scored.jsonl", "RFT", eval_split=0.25)
    assert len(measured(capsys)) == len(trainer.eval_dataset)


@pytest.mark.jobs
def test_a_row_with_several_answers_counts_as_one(train):
    rows = [
        {"prompt": row["prompt"], "completions": [" yes", " why"], "scores": [1, 1]}
        for row in make_rows("completion", 12)
    ]
    write_jsonl(Path("lists.jsonl"), rows)
    trainer = train("lists.jsonl", "RFT", eval_split=0.25)
    held = [trainer.processing_class.decode(tokens) for tokens in trainer.eval_dataset["input_ids"]]
    wanted = [row for row in rows if f"{row['prompt']} yes<|im_end|>" in held]
    assert len(wanted) == 3 and [raw for _, _, raw in find_held_out(Path("run"))[0].rows()] == wanted


@pytest.mark.jobs
def test_an_online_run_is_scored_with_its_built_in_rewards(tiny, capsys):
    write_jsonl(Path("prompts.jsonl"), make_rows("chat_prompt"))
    options = "--dataset_name", "prompts.jsonl", "--eval_split", 0.25, "--output_dir", "run", "--max_steps", 1
    sampling = "--reward_funcs", "format", "--max_completion_length", 3, "--num_generations", 2, "--bf16", False
    run(capsys, "grpo", "--model_name_or_path", tiny, *options, *sampling)
    assert ["reward" in row["measures"] for row in measured(capsys)] == [True, True]


@pytest.mark.jobs
@pytest.mark.parametrize(
    ("data", "options", "words"),
    [
        ("data/train.jsonl", {}, "held no rows out"),
        (make_rows("completion"), {"eval_split": 0.25}, "an object in memory"),
    ],
)
def test_a_run_without_rows_to_find(data, options, words, train, capsys):
    train(data, **options)
    assert words in fails(capsys, "eval", "run")


def test_a_run_of_the_first_release_and_a_plain_model(tiny, capsys):
    with tarfile.open(Path(__file__).parents[1] / "stored/format_1.tar.xz") as archive:
        archive.extractall(filter="data")
    assert "no record of held-out rows" in fails(capsys, "eval", "full")
    assert "is no run's folder" in fails(capsys, "eval", tiny)
    assert "`--columns` needs `--dataset_name`" in fails(capsys, "eval", "full", "--columns", "prompt=Frage")


@pytest.mark.parametrize("options", [{}, {"eval_split": 0.25}])
def test_formatted_rows_are_not_measured_as_they_were_written(options, tiny):
    config = SFTConfig("run", bf16=False, **options)
    SFTTrainer(tiny, config, train_dataset="data", formatting_func=lambda row: row["prompt"]).save_model()
    with pytest.raises(InputError, match="formatting_func"):
        find_held_out(Path("run"))
