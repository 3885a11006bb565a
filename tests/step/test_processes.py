"""Two real processes give what one gives."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.step import worker
from tests.training import assert_same_update, save_tiny

BACKENDS = {
    "ddp": {"wrapper": "DistributedDataParallel", "sharded": False, "trees": True},
    "zero3": {"wrapper": "DeepSpeedEngine", "sharded": True, "trees": True},
}


def launch(*arguments, cache):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={port}", "--nproc_per_node=2"]
    environment = os.environ | {
        "OMP_NUM_THREADS": "1",
        "TRL_EXT_CACHE": str(cache),
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",  # DeepSpeed looks for ninja
    }
    command = [sys.executable, *launcher, *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=400)


def results(folder):
    (file,) = folder.glob("*model.safetensors")
    lines = (folder / "metrics.jsonl").read_text(encoding="utf-8").splitlines()
    metrics = [
        {key: value for key, value in json.loads(line).items() if not any(w in key for w in ("time", "second", "flos"))}
        for line in lines
    ]
    metrics[0].pop("rewards/accuracies", None)  # in the first step all pairs tie, and rounding picks the winners
    return load_file(file), metrics


@pytest.mark.parametrize("backend", BACKENDS)
def test_two_processes_equal_one(backend, tmp_path):
    if backend == "zero3":
        pytest.importorskip("deepspeed")
    model = save_tiny(tmp_path / "model", tie_word_embeddings=True)
    start = load_file(f"{model}/model.safetensors")
    done = launch("-m", "tests.step.worker", backend, model, tmp_path / "two", cache=tmp_path / "their cache")
    assert done.returncode == 0, done.stderr[-6000:]
    for case in worker.CASES:
        worker.run(case, model, tmp_path / "one" / case, 1)
        (got, got_metrics), (want, want_metrics) = (results(tmp_path / side / case) for side in ("two", "one"))
        assert json.loads((tmp_path / "two" / case / "facts.json").read_bytes()) == BACKENDS[backend]
        names = [name for name in want if "base_layer" not in name]
        before = {name: start.get(name, torch.zeros_like(want[name])) for name in names}
        assert_same_update(*(torch.cat([side[name].flatten() for name in names]) for side in (got, want, before)))
        for got_line, want_line in zip(got_metrics, want_metrics, strict=True):
            assert got_line == pytest.approx(want_line, rel=1e-3, abs=1e-5), case


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("trainer = build('SFT', folder); trainer.normaliser = lambda step: 1 / (1 - rank)", "division by zero"),
        ("trainer = build('SFT', folder, make_rows('text', seed=rank))", "different rows"),
    ],
)
def test_a_fault_in_one_process_ends_both_with_its_message(fault, words, tmp_path):
    script = f"""
import os, sys
sys.path.insert(0, {str(Path.cwd())!r})
from tests.training import build, make_rows
folder, rank = {str(tmp_path)!r}, int(os.environ["RANK"])
{fault}
trainer.train()
"""
    (tmp_path / "fail.py").write_text(script, encoding="utf-8")
    done = launch(tmp_path / "fail.py", cache=tmp_path / "cache")
    assert done.returncode != 0 and words in done.stderr
