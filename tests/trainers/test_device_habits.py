"""What makes a step slow on a GPU, counted on the CPU."""

from collections import Counter

import pytest
import torch
from torch.overrides import TorchFunctionMode

from tests.text import make_rows
from tests.tiny import tiny_model
from tests.training import build, kind_for, trained, weights
from trl_ext.engine import recompute
from trl_ext.trainers import backends

# Each needs a tensor's values on the host, and so waits for the device.
WAITS = {"item", "tolist", "cpu", "numpy", "nonzero", "unique", "masked_select", "__bool__", "__int__", "__float__"}


class Calls(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_function__(self, function, types, arguments=(), options=None):
        name = getattr(function, "__name__", "")
        is_masking = name == "__getitem__" and getattr(arguments[1], "dtype", None) == torch.bool
        self.counts["masked_select" if is_masking else name] += 1
        return function(*arguments, **options or {})


def calls_in_the_packs_of(trainer):
    backward, calls = trainer.learner.policy.runner.backward, Calls()

    def counted(*arguments):
        with calls:
            return backward(*arguments)

    trainer.learner.policy.runner.backward = counted
    trainer.train()
    assert calls.counts["linear"]
    return calls.counts


@pytest.mark.parametrize("method", ["SFT", "DPO", "SimPO", "AOT", "KTO", "Reward", "KD", "GRPO", "PPO"])
def test_no_pack_waits_for_the_device(method, tmp_path):
    trainer = build(method, tmp_path, per_device_train_batch_size=2, gradient_accumulation_steps=4, max_steps=1)
    assert not WAITS & calls_in_the_packs_of(trainer).keys()


def test_more_rows_in_a_pack_add_no_matrix_multiplies(tmp_path):
    few, many = (
        calls_in_the_packs_of(build("DPO", tmp_path, make_rows(kind_for("DPO"), rows), max_steps=1)) for rows in (2, 8)
    )
    assert few["linear"] == many["linear"]


@pytest.mark.parametrize(
    ("options", "spare", "recomputed"),
    [({}, 2**30, 0), ({}, 1500, 1), ({}, 0, 2), ({"activation_checkpointing": True}, 2**30, 2)],
)
def test_layers_are_recomputed_only_as_memory_needs(options, spare, recomputed, tmp_path, monkeypatch):
    monkeypatch.setattr(backends, "spare_bytes", lambda *_: spare)
    monkeypatch.setattr(recompute, "bytes_per_layer", lambda *_: 1000)
    model, passes = tiny_model(), []
    for layer in model.model.layers:
        layer.input_layernorm.register_forward_hook(lambda *_: passes.append(torch.is_grad_enabled()))
    trainer = build("DPO", tmp_path, model=model, **options)
    make_step = trainer.steps.make_step
    trainer.steps.make_step = lambda *arguments: passes.clear() or make_step(*arguments)  # to leave the self-check out
    trainer.train()
    assert sum(passes) == 2 + recomputed
    assert torch.equal(weights(model), weights(trained("DPO", tmp_path, activation_checkpointing=False).model))
