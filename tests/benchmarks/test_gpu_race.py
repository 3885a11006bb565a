"""`make bench-gpu`: the whole command at its small size, and its decisions on made-up results."""

import math
import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM

from benchmarks import gpu, tuning
from benchmarks.random_models import MODELS
from benchmarks.random_rows import WORKLOADS
from benchmarks.results import OUT_OF_TIME, Entry, Result, Step
from benchmarks.tuning import DEFAULTS, OURS, TUNED
from tests.commands import read_jsonl


def timed(seconds, gigabytes=1.0):
    return Result([Step(99.0), Step(seconds)], gigabytes=gigabytes)


@pytest.mark.bench
def test_both_libraries_do_the_same_work_in_each_part(tmp_path):
    command = ["make", "bench-gpu", f"PYTHON={sys.executable}", f"FLAGS=--size small --output-dir {tmp_path}"]
    done = subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    results = {(result["part"], result["entry"]): result for result in read_jsonl(tmp_path / "results.jsonl")}
    assert set(results) == {(part, entry) for part in gpu.SMALL_PARTS for entry in (OURS, TUNED)}
    assert {part.partition("/")[2] for part, _ in results} == set(WORKLOADS)
    for (part, entry), result in results.items():
        assert result["failure"] is None and len(result["steps"]) == 3, (part, entry)
        assert min(result[name] for name in ("tokens_a_second", "warm_share", "start_up", "gigabytes")) > 0
        assert result["first_gradient_norm"] > 0
        if part.endswith("grpo"):  # a random model seldom draws its end token
            assert all(0.8 * 16 * 32 < step["sampled"] <= 16 * 32 for step in result["steps"])
            assert all(0 < step["generation"] < step["seconds"] for step in result["steps"])
        else:
            rival = results[part, TUNED]
            assert result["loss"] == pytest.approx(rival["loss"], rel=0.02)
            assert result["first_gradient_norm"] == pytest.approx(rival["first_gradient_norm"], rel=0.05)
    report = (tmp_path / "report.md").read_text(encoding="utf-8")
    assert report.count("not judged here") == report.count(f"### A step of {OURS}") == len(gpu.SMALL_PARTS)
    assert all(results[part, OURS]["profile"]["longest"] for part in gpu.SMALL_PARTS)


def make_part(race, folder, deadline):
    machine = {"device": "CPU", "matmul_rate": 1e9}
    return gpu.Part("a/part", race, 1.7, True, machine, gpu.Output(folder), deadline, math.inf, DEFAULTS)


@pytest.mark.jobs
def test_a_failed_entry_is_reported_with_its_cause_and_the_next_one_runs(race, tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    part = make_part(race, tmp_path, math.inf)
    part.run(OURS, Entry("trl_ext", options={"beta": -1.0}))
    assert part.run(DEFAULTS, Entry("trl")).warm_seconds
    part.report()
    assert part.has_failed
    assert "**InputError: `beta`" in (tmp_path / "report.md").read_text(encoding="utf-8")
    assert "Traceback" in (tmp_path / "log.txt").read_text(encoding="utf-8")


def test_an_entry_is_ended_at_its_share_of_the_time_and_none_starts_after_the_deadline(race, tmp_path, monkeypatch):
    part = replace(make_part(race, tmp_path, math.inf), most_seconds=0.1)
    part.run(OURS, Entry("trl_ext"))
    monkeypatch.delattr(gpu, "run_entry")
    replace(part, deadline=0).run(DEFAULTS, Entry("trl"))
    assert [result["failure"] for result in read_jsonl(tmp_path / "results.jsonl")] == [OUT_OF_TIME] * 2


def test_the_search_builds_on_the_fastest_setting_and_goes_on_after_a_failure(race):
    runs = {}

    def run(name, entry):
        if entry.library == "trl" and entry.batch_size > 4 and name != DEFAULTS:
            result = Result(failure="OutOfMemoryError: CUDA out of memory.")
        else:
            result = timed({"TRL, Liger": 1.0, "TRL, reference ahead": 0.9, OURS: 0.1}.get(name, 2.0))
        runs[name] = entry, result
        return result

    tuning.search(race, tuning.tuned(race, batch_tokens=10**6), list(tuning.ENTRIES), run)
    assert runs[TUNED][1].failure and runs["TRL, twice the batch"][1].failure
    assert tuning.fastest_of_trl(runs) == "TRL, reference ahead"
    best, _ = runs["TRL, reference ahead"]
    assert (best.batch_size, best.cudnn_attention, best.options["use_liger_kernel"]) == (4, False, True)
    assert "TRL, compiled" in runs and not any("continuous" in name for name in runs)


@pytest.mark.parametrize(
    ("ours", "expected"),
    [
        (timed(1.0), ["**2.00** times", "**met**"]),
        (timed(1.25), ["**1.60** times", "**missed**"]),
        (timed(1.0, gigabytes=1.1), ["**2.00** times", "**missed**"]),
        (replace(timed(1.0), failure=OUT_OF_TIME), ["**2.00** times"]),
        (replace(timed(1.0), failure="OutOfMemoryError"), ["No ratio"]),
    ],
)
def test_the_verdict_needs_the_speed_and_the_memory(ours, expected):
    runs = {
        OURS: (Entry("trl_ext"), ours),
        DEFAULTS: (Entry("trl"), timed(3.0, gigabytes=9.0)),
        TUNED: (Entry("trl"), timed(2.0)),
        "TRL, compiled": (Entry("trl"), Result(failure=OUT_OF_TIME)),
    }
    verdict = gpu.verdict(runs, 1.7, is_judged=True)
    assert all(words in verdict for words in expected)
    assert "No ratio" in verdict or "might be faster: TRL, compiled" in verdict


def test_a_pattern_that_matches_nothing_is_refused(capsys):
    with pytest.raises(SystemExit, match="2"):
        gpu.main(parts=("dense-full/pairs", "dense/pairs"))
    assert "'dense/pairs'" in capsys.readouterr().err


@pytest.mark.parametrize("name", MODELS)
def test_a_model_has_about_one_or_eight_billion_weights_and_its_lora_targets(name):
    model = MODELS[name]
    with torch.device("meta"):
        made = AutoModelForCausalLM.from_config(model.config())
    assert made.num_parameters() == pytest.approx(8e9 if model.lora else 1e9, rel=0.25)
    assert set(model.lora_targets or ()) <= {path.rpartition(".")[2] for path, _ in made.named_modules()}
