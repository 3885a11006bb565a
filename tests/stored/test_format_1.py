"""Checkpoints that the first release wrote go on to where that release's unbroken run ended."""

import tarfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.stored.format_1 import run
from tests.training import assert_same_update, save_tiny, weights
from trl_ext import InputError
from trl_ext.runs.merging import load_trained

pytestmark = pytest.mark.jobs


@pytest.fixture(autouse=True)
def stored_runs(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name("format_1.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("case", "tolerance"),
    [
        ("full", 1e-3),
        ("moving_reference", 1e-3),
        ("adapter_in_bf16", 0.1),
        ("bf16_weights", 0.5),  # that release rounded each update
    ],
)
def test_it_resumes(case, tolerance):
    then, resumed = load_file(f"{case}.safetensors"), run(case, case, resume_from_checkpoint=True)
    assert {weight.dtype for weight in resumed.model.parameters()} == {then["stopped"].dtype}
    ends = (values.float() for values in (weights(resumed.model), then["unbroken"], then["stopped"]))
    assert_same_update(*ends, tolerance=tolerance)


def test_the_checkpoint_as_the_model_finds_its_reference():
    then = load_file("full.safetensors")
    resumed = run("full", "full", model="full/checkpoint-2", resume_from_checkpoint=True)
    assert_same_update(weights(resumed.model), then["unbroken"], then["stopped"], tolerance=1e-3)


def test_an_adapter_loads_over_the_base_that_it_had():
    model = load_trained(Path("adapter_in_bf16/checkpoint-2"), {})
    assert torch.equal(weights(model), load_file("adapter_in_bf16.safetensors")["stopped"])


def test_another_base_is_refused():
    save_tiny("model", hidden_size=8, intermediate_size=8, num_hidden_layers=1)
    with pytest.raises(InputError, match="base weights"):
        run("adapter_in_bf16", "adapter_in_bf16", resume_from_checkpoint=True)
