import csv
import json
import random
import shutil
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import closing
from pathlib import Path

import pytest
import yaml

from tests.commands import fails, read_jsonl, run
from tests.endpoint import KEY, Raw, Reasoner
from tests.synthesis.documents import write_pdf
from tests.synthesis.teaching import classroom, drafting, dropped, make, settings, teacher
from tests.training import build
from trl_ext import InputError
from trl_ext.data import load_dataset
from trl_ext.generation import endpoints
from trl_ext.rewards import gsm8k


def config_file(endpoint, folder, **options):
    (path := folder / "synth.yaml").write_text(yaml.safe_dump(settings(endpoint, folder, **options)), encoding="utf-8")
    return path


def test_the_command_makes_the_calls_it_foretold_and_keeps_no_key(endpoint, tmp_path, capsys):
    path = config_file(endpoint, tmp_path, teacher_key_env="SOME_KEY", stages=["deduplicate", {"vote": {"votes": 2}}])
    foretold = run(capsys, "synth", path, "--dry_run")
    assert not endpoint.requests and not (tmp_path / "out").exists()
    result = run(capsys, "synth", path)
    assert foretold["calls"] == result["calls"] == len(endpoint.requests) == 1 + 6 * 3
    assert (result["kept"], result["input_tokens"], result["output_tokens"]) == (6, 7 * 19, 3 * 19)
    assert all(request.body["response_format"]["type"] == "json_schema" for request in endpoint.requests)
    assert not any(KEY.encode() in file.read_bytes() for file in (tmp_path / "out").rglob("*.*"))
    card = (tmp_path / "out" / "README.md").read_text(encoding="utf-8")
    assert "model-written, by big" in card and "| vote | 6 |" in card


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "csv"])
def test_every_file_trains_as_it_is(endpoint, tmp_path, kind):
    endpoint.reply = classroom
    pairs = [(f"What is {first} plus 1?", f"#### {first + 1}") for first in range(20, 28)]
    options = {"student": "small", "student_url": endpoint.url, "documents": [write_pdf(tmp_path / "a.pdf")]}
    record, _ = make(
        endpoint, tmp_path, stages=[drafting(*pairs), "difficulty"], rows=8, format=kind, test_share=0.4, **options
    )
    for method, layout in (("SFT", "sft"), ("DPO", "preference"), ("GRPO", "prompts")):
        online = {"reward_funcs": gsm8k, "num_generations": 2} if method == "GRPO" else {}
        trainer = build(method, tmp_path / method, load_dataset(tmp_path / "out" / layout), max_steps=1, **online)
        assert trainer.train().global_step == 1
        assert len(trainer.train_dataset) == record["files"][f"{layout}/train.{kind}"] < 8


def test_no_cell_of_a_csv_is_a_formula(endpoint, tmp_path):
    def from_a_file(sample, _):
        return type(sample)("=1+1", f"#### {answers.pop()}", passage="@SUM(A1)")

    answers = ["=HYPERLINK(1)", "-3"]
    make(endpoint, tmp_path, stages=[from_a_file], rows=2, format="csv", test_share=0)
    with (tmp_path / "out" / "prompts" / "train.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert {row["answer"] for row in rows} == {"-3", "<answer>=HYPERLINK(1)</answer>"}
    assert rows[0]["passage"] == "'@SUM(A1)" and json.loads(rows[0]["prompt"])[0]["content"].startswith("=1+1")


def test_a_changed_config_pays_only_for_what_changed(endpoint, tmp_path):
    def new_calls(**options):
        endpoint.requests.clear()
        return make(endpoint, tmp_path, **options)[1], len(endpoint.requests)

    rows, calls = new_calls()
    assert calls == 1 + 6 * 5 and new_calls() == (rows, 0) == new_calls(format="csv", workers=1)
    assert not list((tmp_path / "out" / "sft").glob("*.jsonl"))
    more, calls = new_calls(rows=8)
    assert (more[:6], calls) == (rows, 2 * 5)
    assert new_calls(stages=[{"vote": {"votes": 5}}])[1] == 6
    assert new_calls(teacher="another")[1] == 1 + 6 * 5


def test_a_budget_stops_cleanly_and_a_larger_one_goes_on(endpoint, tmp_path):
    record, rows = make(endpoint, tmp_path, rows=30, token_budget=1000, workers=2)
    assert record["status"] == "stopped" and 0 < len(rows) < 30 and 100 <= len(endpoint.requests) <= 101
    assert sum(count for name, count in record["files"].items() if name.startswith("sft")) == len(rows)
    record, rows = make(endpoint, tmp_path, rows=30, token_budget=10_000)
    assert (record["status"], len(endpoint.requests)) == ("completed", 1 + 30 * 5)
    assert rows == make(endpoint, tmp_path / "unbroken", rows=30)[1]


def test_a_fifth_of_calls_failing_changes_no_row(endpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(endpoints, "GARBLED_PAUSE", 0)
    _, wanted = make(endpoint, tmp_path / "calm", rows=20)
    rng, struck = random.Random(0), set()
    faults = {
        "busy": lambda _: 429,
        "broken": lambda _: 500,
        "slow": lambda _: time.sleep(1.2),
        "cut body": lambda _: Raw(200, '{"choices": [{"mess'),
        "cut reply": lambda request: teacher(request)[:-9],
    }

    def unreliable(request):
        if rng.random() >= 0.2:
            return teacher(request)
        struck.add(name := rng.choice(list(faults)))
        return faults[name](request)

    endpoint.reply = unreliable
    record, rows = make(endpoint, tmp_path, rows=20, timeout=1, workers=16)
    assert rows == wanted and struck == set(faults) and record["unreadable_replies"] > 0


def test_replies_that_never_parse_are_counted(endpoint, tmp_path, capsys):
    endpoint.reply = lambda request: "I would rather not." if "topic 0" in request.text else teacher(request)
    record, rows = make(endpoint, tmp_path, rows=10)
    assert len(rows) == 5 and dropped(record) == {"the teacher's reply cannot be read": 5}
    assert "Every row was dropped" in fails(capsys, "synth", config_file(endpoint, tmp_path, rows=5))


def test_an_outage_ends_the_run_and_loses_nothing(endpoint, tmp_path):
    _, rows = make(endpoint, tmp_path)
    endpoint.reply = lambda _: 503
    with pytest.raises(OSError, match="503"):
        make(endpoint, tmp_path, rows=12, retries=1)
    assert read_jsonl(tmp_path / "out" / "rows.jsonl") == rows == make(endpoint, tmp_path)[1]


@pytest.mark.parametrize("status", [400, 500])
def test_a_request_that_always_fails_costs_one_row_until_it_is_mended(endpoint, tmp_path, status):
    endpoint.reply = lambda request: status if "topic 1" in request.text else teacher(request)
    record, rows = make(endpoint, tmp_path, retries=0)
    assert len(rows) == 5 and f"status {status}" in record["notes"][0]
    endpoint.reply = teacher
    assert len(make(endpoint, tmp_path)[1]) == 6


@pytest.mark.parametrize("style", ["openai", "openai with 400", "anthropic", "vllm", "inline", "parts", "hidden"])
def test_a_reasoning_model_teaches_with_default_settings(endpoint, tmp_path, style):
    endpoint.reply = model = Reasoner(teacher, style)
    options = {"teacher_api": "anthropic" if style == "anthropic" else "openai", "stages": []}
    record, rows = make(endpoint, tmp_path, **options)
    assert (len(rows), record["unreadable_replies"]) == (6, 0)
    assert record["output_tokens"] == model.billed == 512 + 7 * 2003  # the first call shows that it reasons
    endpoint.requests.clear()
    assert make(endpoint, tmp_path, **options)[1] == rows and not endpoint.requests


def test_more_room_for_reasoning_repeats_only_the_calls_that_lacked_it(endpoint, tmp_path):
    brief, long = Reasoner(teacher, "vllm", thought=100), Reasoner(teacher, "vllm")
    endpoint.reply = lambda request: long(request) if "topic 1" in request.text else brief(request)
    for room, calls, kept in [(1000, 7, 5), (1000, 0, 5), (5000, 2, 6), (5000, 0, 6), (9000, 0, 6)]:
        endpoint.requests.clear()
        record, rows = make(endpoint, tmp_path, reasoning_tokens=room, stages=[])
        assert (len(endpoint.requests), len(rows)) == (calls, kept)
        assert ("Raise `reasoning_tokens`" in str(record["notes"])) == (kept == 5)


def test_a_teacher_that_only_reasons_ends_the_run(endpoint, tmp_path):
    endpoint.reply = Reasoner(teacher, "vllm", thought=10**5)
    with pytest.raises(InputError, match="brought no answer.*`reasoning_tokens`"):
        make(endpoint, tmp_path, rows=500, workers=1)
    assert len(endpoint.requests) < 20


def test_a_spent_budget_leaves_the_earlier_rows(endpoint, tmp_path):
    _, rows = make(endpoint, tmp_path)
    with pytest.raises(InputError, match="earlier rows stay"):
        make(endpoint, tmp_path, seed=1, token_budget=10)
    assert read_jsonl(tmp_path / "out" / "rows.jsonl") == rows


def test_its_own_output_is_no_source(endpoint, tmp_path):
    options = {"documents": [write_pdf(tmp_path / "a.pdf").parent], "stages": []}
    make(endpoint, tmp_path, **options)
    record, _ = make(endpoint, tmp_path, **options)
    assert record["calls"] == record["reused_calls"] and not record["notes"]


def test_a_folder_of_other_files_is_not_overwritten(endpoint, tmp_path):
    (tmp_path / "README.md").touch()
    with pytest.raises(InputError, match="would overwrite"):
        make(endpoint, tmp_path, output_dir=str(tmp_path))


@pytest.mark.parametrize("name", ["README.md", "rows.jsonl", "sft/train.jsonl", "preference/test.csv"])
def test_a_file_that_the_user_edited_or_added_stays(endpoint, tmp_path, name):
    make(endpoint, tmp_path, stages=[])
    (path := tmp_path / "out" / name).parent.mkdir(exist_ok=True)
    path.write_bytes(b"mine")
    endpoint.requests.clear()
    with pytest.raises(InputError, match="edited or added"):
        make(endpoint, tmp_path, stages=[], rows=8)
    assert path.read_bytes() == b"mine" and not endpoint.requests
    path.rename(tmp_path / "moved")
    assert (len(make(endpoint, tmp_path, stages=[], rows=8)[1]), len(endpoint.requests)) == (8, 2)


def test_an_edit_during_the_run_stays(endpoint, tmp_path):
    def editing(sample, _):
        (tmp_path / "out" / "README.md").write_bytes(b"mine")
        return sample

    make(endpoint, tmp_path, stages=[])
    with pytest.raises(InputError, match="edited or added"):
        make(endpoint, tmp_path, stages=[editing])
    assert (tmp_path / "out" / "README.md").read_bytes() == b"mine"


def test_a_run_that_ends_among_its_renames_goes_on(endpoint, tmp_path, monkeypatch):
    def failing(path, target, replace=Path.replace):
        if target == tmp_path / "out" / "README.md":
            raise OSError("No space left on device")
        return replace(path, target)

    make(endpoint, tmp_path, stages=[])
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(Path, "replace", failing)
        make(endpoint, tmp_path, stages=[], rows=8)
    assert len(read_jsonl(tmp_path / "out" / "rows.jsonl")) == 8
    assert make(endpoint, tmp_path, stages=[], rows=9)[0]["kept"] == 9


@pytest.mark.parametrize(("option", "name"), [("examples", "sft/train.jsonl"), ("documents", "README.md")])
def test_no_input_is_overwritten(endpoint, tmp_path, option, name):
    make(endpoint, tmp_path, stages=[])
    with pytest.raises(InputError, match="would also write there"):
        make(endpoint, tmp_path, stages=[], **{option: str(tmp_path / "out" / name)})


def test_another_database_is_not_written_to(endpoint, tmp_path):
    with closing(sqlite3.connect(path := tmp_path / "calls.sqlite")) as database:
        database.execute("CREATE TABLE customers (name)")
    before = path.read_bytes()
    with pytest.raises(InputError, match="not written by trl-ext"):
        make(endpoint, tmp_path, output_dir=str(tmp_path))
    assert path.read_bytes() == before


def test_a_budget_too_small_for_a_row_is_no_success(endpoint, tmp_path, capsys):
    path = config_file(endpoint, tmp_path, token_budget=10)
    assert "ran out before any row" in fails(capsys, "synth", path)
    assert "with 0 of 6 rows" in (tmp_path / "out" / "README.md").read_text(encoding="utf-8")
    result = run(capsys, "synth", path, "--token_budget", 1000)
    assert (result["status"], result["warnings"], len(endpoint.requests)) == ("completed", [], 1 + 6 * 5)


def test_a_key_among_the_request_options_is_sent_and_not_saved(endpoint, tmp_path):
    options = {"api_key": "one-secret", "route": {"Authorization": "two-secret"}, "reasoning_effort": "low"}
    record, _ = make(endpoint, tmp_path, request_options=options, stages=[])
    assert endpoint.requests[0].body["api_key"] == "one-secret"
    assert record["config"]["request_options"]["reasoning_effort"] == "low"
    assert not [file for file in (tmp_path / "out").rglob("*.*") if b"-secret" in file.read_bytes()]


def test_a_student_with_another_template_is_asked_again(endpoint, tmp_path, tiny):
    def new_calls():
        options = {"student": str(student), "max_tokens": 2, "stages": [{"difficulty": {"samples": 2}}], "rows": 1}
        record, _ = make(endpoint, tmp_path, **options)
        return record["calls"] - record["reused_calls"]

    student = shutil.copytree(tiny, tmp_path / "student")
    assert new_calls() == 2 + 2
    (student / "README.md").write_bytes(b"Notes.")
    assert new_calls() == 0
    template = student / "chat_template.jinja"
    template.write_bytes(b"Be brief. " + template.read_bytes())
    assert (new_calls(), new_calls()) == (2, 0)


def test_a_local_model_teaches_and_is_examined(endpoint, tmp_path, tiny):
    babble, _ = make(endpoint, tmp_path / "local", rows=2, teacher=str(tiny), teacher_url=None, max_tokens=4, stages=[])
    assert (babble["status"], babble["unreadable_replies"], babble["kept"]) == ("empty", 3 * 3, 0)
    record, _ = make(
        endpoint, tmp_path, student=str(tiny), max_tokens=4, stages=[{"difficulty": {"samples": 2}}], rows=2
    )
    assert record["levels"] == {"unsolved": 2}


@pytest.mark.jobs
def test_after_sigkill_only_the_calls_in_flight_are_made_again(endpoint, tmp_path):
    _, wanted = make(endpoint, tmp_path / "unbroken", rows=40)
    calls, halfway = len(endpoint.requests), threading.Event()
    endpoint.requests.clear()

    def watched(request):
        if len(endpoint.requests) >= calls // 2:
            halfway.set()
        return teacher(request)

    endpoint.reply = watched
    with subprocess.Popen(
        [sys.executable, "-m", "trl_ext", "synth", config_file(endpoint, tmp_path, rows=40)]
    ) as process:
        assert halfway.wait(120)
        process.kill()
    assert len(endpoint.requests) < calls
    assert make(endpoint, tmp_path, rows=40)[1] == wanted and len(endpoint.requests) <= calls + 4


@pytest.mark.parametrize("seed", range(4))
def test_a_small_run_gets_its_share_of_test_rows(endpoint, tmp_path, seed):
    record, _ = make(endpoint, tmp_path, stages=["deduplicate"], rows=19, seed=seed)
    assert 2 <= record["files"]["sft/test.jsonl"] == 19 - record["files"]["sft/train.jsonl"]
