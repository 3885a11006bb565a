import json

import pytest

from tests.commands import fails, read_jsonl, run, write_jsonl
from tests.text import make_rows
from tests.training import save_tiny
from trl_ext import SFTConfig, SimPOConfig
from trl_ext.cli.main import main
from trl_ext.data import load_dataset
from trl_ext.evaluation import comparison
from trl_ext.evaluation.split import write_split
from trl_ext.evaluation.variants import variants_of


@pytest.fixture
def command(tiny, tmp_path):
    data = write_jsonl(tmp_path / "pairs.jsonl", make_rows("chat_pair", 60))
    return [
        *("compare", "--model_name_or_path", tiny, "--dataset_name", data, "--output_dir", tmp_path / "out"),
        *("--eval_split", 0.4, "--num_train_epochs", 1, "--learning_rate", 1e-2, "--max_new_tokens", 4),
    ]


@pytest.fixture
def launched(monkeypatch):
    """Trains in this process, which saves starting one for each run."""
    launched = []

    def run_module(arguments, _):
        launched.append(arguments[1])
        return main(arguments[1:])

    monkeypatch.setattr(comparison, "run_module", run_module)
    return launched


def test_methods_share_a_split_and_a_reference_and_resume(command, launched, tmp_path, capsys):
    result = run(capsys, *command, "--methods", "dpo,ipo,kto,sft", "--rank_by", "accuracy_over_base")
    assert result["ranking"][-1]["label"] == "base"
    assert not result["ranking"][0]["against_base"]["within_noise"]
    train, test = (read_jsonl(tmp_path / f"out/data/{name}.jsonl") for name in ("train", "test"))
    assert len(train) + len(test) == 60 and not {str(it["prompt"]) for it in train} & {str(it["prompt"]) for it in test}
    assert len(list((tmp_path / "cache/reference").glob("*.sqlite"))) == 1
    assert "| dpo |" in (tmp_path / "out/ranking.md").read_text(encoding="utf-8")
    more = run(capsys, *command, "--methods", "dpo,ipo,kto,sft,simpo")
    assert launched == ["dpo", "ipo", "kto", "sft", "simpo"] and len(more["ranking"]) == 6
    assert "another `beta`" in fails(capsys, *command, "--methods", "dpo", "--beta", 0.3)


@pytest.mark.jobs
def test_it_leaves_out_trained_rows_shows_default_rates_and_knows_its_base(launched, tmp_path, capsys):
    rows = make_rows("chat_pair", 6)
    train, test = write_jsonl(tmp_path / "train.jsonl", rows[:4]), write_jsonl(tmp_path / "test.jsonl", rows[3:])
    command = ["compare", "--methods", "simpo,sft", "--model_name_or_path", save_tiny(tmp_path / "base")]
    command += ["--dataset_name", train, "--output_dir", tmp_path / "out", "--max_steps", 1, "--shown_answers", 0]
    assert "No evaluation row is held out" in fails(capsys, *command, "--eval_dataset_name", train)
    result = run(capsys, *command, "--eval_dataset_name", test)
    assert result["trained_rows_left_out"] == 1 and result["ranking"][0]["measures"]["nll"]["rows"] == 2
    assert result["known_held_out"]
    rates = f"| learning_rate | {SimPOConfig.learning_rate} | {SFTConfig.learning_rate} |"
    assert rates in (tmp_path / "out/ranking.md").read_text(encoding="utf-8")
    assert "<td>learning_rate" in (tmp_path / "out/report.html").read_text(encoding="utf-8")
    save_tiny(tmp_path / "base", initializer_range=0.3)
    assert "`model_name_or_path` names has changed" in fails(capsys, *command, "--eval_dataset_name", test)


def test_the_split_has_the_size_asked_for(tmp_path):
    rows = make_rows("pair", 100)
    rows[:50] = [row | {"prompt": f"why {number % 5}"} for number, row in enumerate(rows[:50])]
    write_split(load_dataset(rows), None, 0.2, tmp_path, skip_bad_rows=False, may_differ=False)
    assert abs(len(read_jsonl(tmp_path / "test.jsonl")) - 20) <= 2


def test_a_grid_gives_each_method_its_own_options():
    variants = variants_of(["dpo", "sft"], {"beta": 0.2}, {"learning_rate": [1, 2], "dpo.learning_rate": 3})
    assert [(it.label, it.values) for it in variants] == [
        ("dpo", {"beta": 0.2, "learning_rate": 3}),
        ("sft learning_rate=1", {"learning_rate": 1}),
        ("sft learning_rate=2", {"learning_rate": 2}),
    ]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--methods", "dpo,simp"), "Did you mean `simpo`"),
        (("--methods", "dpo", "--grid", '{"bta": [1]}'), "Did you mean `beta`"),
        (("--methods", "dpo", "--grid", '{"beta": [0.1, -1]}'), "For dpo beta=-1"),
        (("--methods", "dpo", "--rank_by", "loss"), "`rank_by` must be one of"),
        (("--methods", "dpo", "--rank_by", "win_rate"), "needs `judge`"),
        (("--methods", "dpo", "--hub_token", "a-login"), "Set HF_TOKEN"),
        (("--methods", "sft", "--beta", 1), "no option `--beta`"),
    ],
)
def test_wrong_input_stops_it_before_any_run(flags, words, command, launched, capsys):
    assert words in fails(capsys, *command, *flags)
    assert not launched


@pytest.mark.jobs
def test_it_survives_a_failed_run(command, tmp_path, capsys):
    grid = json.dumps({"max_length": [3, 512]})
    result = run(capsys, *command, "--methods", "simpo", "--grid", grid)
    assert [it["status"] for it in result["runs"]] == ["failed", "measured"]
    assert "No row of" in result["runs"][0]["error"]
    assert "max_length=3 failed" in (tmp_path / "out/report.html").read_text(encoding="utf-8")
