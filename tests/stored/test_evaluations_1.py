"""An evaluation and a comparison that the first release wrote open whole, and go on."""

import json
import re
import tarfile
from pathlib import Path

import pytest

from tests.commands import fails, read_jsonl, run
from tests.stored.evaluations_1 import COMPARE, EVAL
from tests.training import save_tiny


@pytest.fixture(autouse=True)
def stored_results(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name("evaluations_1.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


def read(path):
    return json.loads(Path(path).read_bytes())


def losses(comparison):
    return {entry["label"]: entry["measures"]["nll"]["mean"] for entry in comparison["ranking"]}


def test_their_reports_have_the_figures_and_claim_no_more(capsys):
    figures = {"measured": [read("measured/evaluation.json")["measures"]["nll"]["mean"]]}
    figures["race"] = losses(read("race/comparison.json")).values()
    for folder, means in figures.items():
        run(capsys, "report", folder)
        page = Path(folder, "report.html").read_text(encoding="utf-8")
        shown = [float(cell.split()[0]) for cell in re.findall(r"<td>([\d.]+ \(.*?)</td>", page)]
        assert all(pytest.approx(mean, abs=1e-3) in shown for mean in means)
        assert "may not be held out" in page and "Held" not in page and "Answers" in page


def test_the_evaluation_is_kept_beside_a_new_one(capsys):
    then, rows = read("measured/evaluation.json"), read_jsonl(Path("measured/rows.jsonl"))
    now = run(capsys, *EVAL)
    assert now["measures"]["nll"]["mean"] == pytest.approx(then["measures"]["nll"]["mean"], rel=1e-5)
    assert not now["known_held_out"] and read_jsonl(Path("measured/earlier/1/rows.jsonl")) == rows


@pytest.mark.jobs
def test_the_comparison_goes_on_with_its_split_and_its_runs(capsys):
    then, rows = read("race/comparison.json"), Path("race/data/test.jsonl").read_bytes()
    for _ in range(2):
        now = run(capsys, *COMPARE)
        assert losses(now) == pytest.approx(losses(then), rel=1e-5)
        assert now["known_held_out"] and not any(it.get("base_is_unchecked") for it in now["runs"])
    assert Path("race/data/test.jsonl").read_bytes() == rows


def test_the_comparison_refuses_another_base(capsys):
    save_tiny("model", hidden_size=8, intermediate_size=8, num_hidden_layers=1)
    assert "has changed since" in fails(capsys, *COMPARE)
    assert "ranking" in read("race/comparison.json")
