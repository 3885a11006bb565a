"""Two real processes give what one gives."""

import functools
import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.distributed import worker
from tests.distributed.launching import assert_same_run, launch
from tests.training import save_tiny
from trl_ext.runs.export import export

# What `make test` runs, and then `make test-jobs`, since DeepSpeed compiles for minutes when it first runs.
# `make test-distributed` has the rest.
QUICK = {"ddp": ("sft", "dpo_replayed", "beta_dpo_coupled", "grpo", "sft_not_finite", "own_loop", "sft_with_logits")}
SLOWER = {
    "zero3": ("dpo_in_pieces", "grpo", "dpo_resumed", "own_loop", "dpo_with_logits"),
    "zero3_offload": ("dpo_moving_reference",),
    "fsdp2": ("dpo_in_pieces", "grpo", "ppo", "dpo_resumed", "dpo_failed", "own_loop_adapter"),
}


def marks_of(backend, case):
    if case in QUICK.get(backend, ()):
        return []
    return [pytest.mark.jobs if case in SLOWER.get(backend, ()) else pytest.mark.distributed]


MATRIX = [
    pytest.param(backend, case, marks=marks_of(backend, case)) for backend in worker.BACKENDS for case in worker.CASES
]


def facts_of(backend):
    stage = int(backend[4]) if backend.startswith("zero") else 0
    return {
        "wrapper": {"ddp": "DistributedDataParallel", "fsdp2": "FSDP"}.get(backend, "DeepSpeedEngine"),
        "stage": stage,
        "offloads": backend.endswith("offload"),
        "sharded": stage == 3 or backend == "fsdp2",
        "trees": True,
    }


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("model"), tie_word_embeddings=True)


@pytest.fixture(scope="module")
def runs(model, tmp_path_factory, request):
    """Gives a case's run folder, by one process or by two. One launch serves all of a back end's selected cases."""
    folder = tmp_path_factory.mktemp("runs")
    selected = [
        item.callspec.params
        for item in request.session.items
        if "case" in item.fixturenames and item.path == request.path
    ]

    @functools.cache
    def launched(backend):
        cases = [params["case"] for params in selected if params["backend"] == backend]
        return launch(
            "-m", "tests.distributed.worker", backend, model, folder / backend, *cases, cache=folder / "cache"
        )

    def run(case, backend=None):
        path = folder / (backend or "alone") / case
        if backend:
            assert launched(backend).returncode == 0 or (path / "facts.json").exists(), launched(backend).stderr[-9000:]
        elif not path.exists():
            worker.run(case, model, path, 1)
        return path

    return run


@pytest.mark.xdist_group("backends")
@pytest.mark.parametrize(("backend", "case"), MATRIX)
def test_two_processes_equal_one(backend, case, runs, model, tmp_path):
    if backend.startswith("zero"):
        pytest.importorskip("deepspeed")
    two, one = runs(case, backend), runs(case)
    assert json.loads((two / "facts.json").read_bytes()) == facts_of(backend)
    assert_same_run(two, one, model)
    # Under ZeRO-3 and FSDP, the checkpoint has shards alone.
    if case in ("dpo_resumed", "dpo_failed", "ppo", "ppo_value_model"):
        exports = [export(run / "checkpoint-1", tmp_path / name).output for name, run in (("2", two), ("1", one))]
        torch.testing.assert_close(*(load_file(folder / "model.safetensors") for folder in exports))


@pytest.mark.distributed
@pytest.mark.parametrize("backend", ["ddp", "zero3", "fsdp2"])
@pytest.mark.parametrize(
    ("name", "case"),
    [("qwen3_5_text", "kd_in_pieces"), ("falcon_h1", "dpo_replayed"), ("glm_moe_dsa", "dpo"), ("deepseek_v4", "dpo")],
)
def test_hybrid_and_sparse_models_share_prefixes_in_two_processes(name, case, backend, tmp_path):
    # The pad token's embedding is zero, so in a row it would tie all of an indexer's scores.
    # A router's loss depends on the split.
    model = save_tiny(tmp_path / "model", name, pad_token_id=0, router_aux_loss_coef=0.0)
    done = launch("-m", "tests.distributed.worker", backend, model, tmp_path, case, cache=tmp_path / "cache")
    assert done.returncode == 0, done.stderr[-9000:]
    assert json.loads((tmp_path / case / "facts.json").read_bytes()) == facts_of(backend)
    worker.run(case, model, tmp_path / "alone", 1)
    assert_same_run(tmp_path / case, tmp_path / "alone", model)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("trainer = build('SFT', folder); trainer.normaliser = lambda step: 1 / (1 - rank)", "division by zero"),
        pytest.param(
            "trainer = build('SFT', folder, make_rows('text', seed=rank))",
            "different rows",
            marks=pytest.mark.distributed,
        ),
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
