"""Runs that are killed or told to stop go on to what an unbroken one gives."""

import functools
import json
import os
import random
import signal
import time

import pytest

from tests.distributed.launching import metrics_in
from tests.faults.jobs import JOBS, STEPS, finish, lines_in, log_of, started, statuses, wait_for
from trl_ext.runs import checkpoints

pytestmark = pytest.mark.xdist_group("kills")


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return functools.cache(lambda job: finish(job, tmp_path_factory.mktemp("unbroken") / "run"))


def assert_goes_on(job, folder, want, **options):
    finish(job, folder, **options)
    for name in ["model.safetensors"] + ["completions.jsonl"] * (job == "grpo"):
        assert (folder / name).read_bytes() == (want / name).read_bytes()
    lines = [
        [{key: it for key, it in line.items() if key != "train_loss"} for line in metrics_in(run)]
        for run in (folder, want)
    ]
    assert lines[0] == lines[1]
    assert json.loads((folder / "run.json").read_bytes())["status"] == "completed"


def kill_at(seed, job, folder):
    """Even seeds aim at a save, and odd ones at any moment. Returns whether a checkpoint was left half-written."""
    draw = random.Random(seed)
    step, lines = draw.randrange(2, STEPS + 1, 2), draw.randrange(STEPS + 3)
    with started(job, folder) as processes:
        if seed % 2:
            wait_for(lambda: folder.exists() and lines_in(folder) >= lines, processes)
        else:
            wait_for((folder / f"checkpoint-{step}").exists, processes)
        time.sleep(draw.uniform(0, 0.05 if seed % 2 else 0.03))
        draw.shuffle(processes)
        for process in processes:
            process.kill()
        assert -signal.SIGKILL in statuses(processes)
    return any(not (path / checkpoints.SEAL).exists() for path in checkpoints.in_order(folder))


@pytest.mark.faults
def test_fifty_kills(unbroken, tmp_path):
    during_saves = 0
    for seed in range(50):
        job, folder = list(JOBS)[seed % len(JOBS)], tmp_path / str(seed)
        during_saves += kill_at(seed, job, folder)
        assert_goes_on(job, folder, unbroken(job))
    print(f"{during_saves} kills fell inside a save")
    assert during_saves >= 5


def test_a_kill_during_a_save(unbroken, tmp_path):
    kill_at(0, "dpo", tmp_path / "run")
    assert_goes_on("dpo", tmp_path / "run", unbroken("dpo"))


@pytest.mark.parametrize(
    ("job", "number"), [("grpo", signal.SIGINT), pytest.param("two processes", signal.SIGTERM, marks=pytest.mark.jobs)]
)
def test_a_signal_to_one_process_saves_and_stops_all(job, number, unbroken, tmp_path):
    with started(job, folder := tmp_path / "run", save_strategy="no") as processes:
        wait_for(lambda: lines_in(folder) >= 2, processes)
        os.kill(processes[-1].pid, number)
        assert set(statuses(processes)) == {1}
    record = json.loads((folder / "run.json").read_bytes())
    assert record["status"] == "stopped" and checkpoints.find(True, folder).name == f"checkpoint-{record['step']}"
    assert f"Stopped by {number.name}. Step {record['step']} is saved" in log_of(folder)
    assert "Traceback" not in log_of(folder)
    assert_goes_on(job, folder, unbroken(job))


def test_two_runs_share_a_cache_and_not_a_folder(unbroken, tmp_path):
    (tmp_path / "a.cache").mkdir()
    (tmp_path / "b.cache").symlink_to(tmp_path / "a.cache")
    with started("dpo", tmp_path / "a") as first, started("dpo", tmp_path / "b") as second:
        wait_for(lambda: lines_in(tmp_path / "a"), first)
        os.kill(first[0].pid, signal.SIGSTOP)
        with started("dpo", tmp_path / "a") as intruder:
            assert statuses(intruder) == [2] and "Another run is writing" in log_of(tmp_path / "a")
        os.kill(first[0].pid, signal.SIGCONT)
        assert statuses(first + second) == [0, 0]
    assert (
        len({(run / "model.safetensors").read_bytes() for run in (tmp_path / "a", tmp_path / "b", unbroken("dpo"))})
        == 1
    )
