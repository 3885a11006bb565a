"""`torch_compile` and `use_liger_kernel`, through a trainer."""

import pytest
import torch
from torch._dynamo.utils import counters
from transformers import TrainerCallback

from tests.text import make_rows
from tests.training import assert_same_update, trained, weights
from trl_ext import DPOConfig
from trl_ext.errors import InputError


class GraphCounter(TrainerCallback):
    def __init__(self):
        self.counts = []

    def on_step_end(self, *_, **__):
        self.counts.append(counters["stats"]["unique_graphs"])


@pytest.mark.jobs
def test_compiling_gives_the_same_update_and_later_steps_compile_nothing(tmp_path):
    torch.compiler.reset()
    counters.clear()
    rows, graphs = make_rows("chat_pair", 40), GraphCounter()
    compiled = trained("DPO", tmp_path / "compiled", rows, callbacks=[graphs], torch_compile_backend="aot_eager")
    assert graphs.counts[0] == graphs.counts[4] > 0
    assert [fusion.name for fusion in compiled.learner.policy.runner.engine.path.fusions] == ["compiled layers"]
    assert_same_update(weights(compiled.model), weights(trained("DPO", tmp_path, rows).model))


@pytest.mark.jobs
def test_where_ligers_kernels_cannot_run_training_says_so_and_is_right(tmp_path, caplog):
    trainer = trained("DPO", tmp_path / "liger", use_liger_kernel=True)
    assert "Running without Liger's kernels" in caplog.text and "Liger" not in repr(trainer.model)
    assert_same_update(weights(trainer.model), weights(trained("DPO", tmp_path).model))


def test_the_launchers_compiler_is_taken(monkeypatch):
    monkeypatch.setenv("ACCELERATE_DYNAMO_BACKEND", "INDUCTOR")
    config = DPOConfig()
    assert config.torch_compile and config.torch_compile_backend == "inductor"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"liger_kernel_config": {"rope": False}}, "needs `use_liger_kernel`"),
        ({"use_liger_kernel": True, "liger_kernel_config": {"cross_entropy": True}}, "Leave `cross_entropy` out"),
    ],
)
def test_a_liger_option_with_no_effect_is_refused(options, words):
    with pytest.raises(InputError, match=words):
        DPOConfig(**options)
