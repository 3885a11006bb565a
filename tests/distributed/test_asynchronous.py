"""Asynchronous training in two real processes. Its order depends on timing, so it has no equal in one."""

import json

import pytest

from tests.distributed.launching import launch
from tests.training import save_tiny


@pytest.mark.distributed
@pytest.mark.parametrize("backend", ["ddp", "zero3", "fsdp2"])
def test_both_take_the_same_rounds_and_each_prompt_once_across_a_stop(backend, tmp_path):
    if backend == "zero3":
        pytest.importorskip("deepspeed")
    model, folder = save_tiny(tmp_path / "model"), tmp_path / "run"
    done = launch("-m", "tests.distributed.asynchronous_worker", backend, model, folder, cache=tmp_path / "cache")
    assert done.returncode == 0, done.stderr[-9000:]
    first, second = (json.loads((folder / f"facts-{rank}.json").read_bytes()) for rank in range(2))
    rows = [row for own in first["rounds"] for row in own]
    assert first == second and sorted(rows) == list(range(11)) and 0 not in rows[:6]
    assert first["gaps"][0] < 1e-4  # before any update, the generator's log-probabilities are the trainer's
