"""Start real processes on the loopback address, and compare what they save."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.training import assert_same_update

VARYING = ("time", "second", "flos", "imbalance")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def environment(cache):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"  # DeepSpeed looks for ninja
    return os.environ | {"OMP_NUM_THREADS": "1", "TRL_EXT_CACHE": str(cache), "PATH": path}


def launch(*arguments, cache):
    launcher = [
        "torch.distributed.run",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
        "--nproc_per_node=2",
    ]
    command = [sys.executable, "-m", *launcher, *map(str, arguments)]
    return subprocess.run(command, env=environment(cache), capture_output=True, text=True, timeout=600)


def metrics_in(folder):
    lines = map(json.loads, (folder / "metrics.jsonl").read_bytes().splitlines())
    return [{key: value for key, value in line.items() if not any(map(key.count, VARYING))} for line in lines]


def assert_same_run(got, want, model):
    """`model` is the folder that both runs started from."""
    start = load_file(f"{model}/model.safetensors")
    for file in want.glob("*.safetensors"):
        ours, theirs = load_file(got / file.name), load_file(file)
        names = [name for name in theirs if "base_layer" not in name]
        known = {name: value for name, value in start.items() if name in theirs and value.shape == theirs[name].shape}
        before = {name: known.get(name, torch.zeros_like(theirs[name])) for name in names}
        assert_same_update(*(torch.cat([side[name].flatten() for name in names]) for side in (ours, theirs, before)))
    assert any(want.glob("*model.safetensors"))
    for ours, theirs in zip(metrics_in(got), metrics_in(want), strict=True):
        is_tied = abs(theirs.get("rewards/margins", theirs.get("eval_rewards/margins", 1))) < 1e-5
        # Where all pairs tie, rounding picks the winners. A skipped step has no loss, and no norm to speak of.
        ignored = ["rewards/accuracies", "eval_rewards/accuracies"] * is_tied
        ignored += ["loss", "grad_norm"] * (ours.get("loss", 0) is theirs.get("loss", 0) is None)
        ours, theirs = ({key: value for key, value in side.items() if key not in ignored} for side in (ours, theirs))
        assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-5)
