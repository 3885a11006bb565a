"""What holds for every online method."""

from statistics import fmean

import pytest
import torch

from tests.text import assistant, make_rows
from tests.tiny import tiny_model
from tests.training import ONLINE, StopAt, assert_same_update, build, kind_for, logged, trained, weights
from trl_ext.objectives.advantages import ESTIMATORS
from trl_ext.objectives.policy import LOSSES

QUICK = {"activation_checkpointing": False, "max_completion_length": 3}
OTHERS = [name for name in ESTIMATORS if name not in ("gae", "grpo", "rloo", "remax", "reinforce_pp")]
VARIANTS = [(stem, {}) for stem in ONLINE] + [
    ("GRPO", {"loss_type": loss, "advantage_estimator": estimator})
    for loss, estimator in zip(list(LOSSES)[-6:], OTHERS, strict=True)
]


@pytest.mark.parametrize("seed", [0, 1, 2])
@pytest.mark.parametrize("stem", ONLINE)
def test_it_learns(stem, seed, tmp_path):
    rows = [row | {"completion": [assistant("yes")]} for row in make_rows("chat_prompt", 2)] * 16
    settings = {"optim": "adamw_torch", "learning_rate": 0.02, "per_device_train_batch_size": 32, "max_steps": 8}
    own = {
        "PPO": {"num_iterations": 1},
        "DAPO": {"overlong_buffer": 0},
        "SPIN": {
            "reward_funcs": lambda completion_ids, **_: [tokens[0] == first for tokens in completion_ids],
            "max_steps": 16,
            "ref_model_sync_steps": 4,
            "loss_type": ["sigmoid", "sft"],
        },
    }.get(stem, {})
    trainer = build(stem, tmp_path, rows, tiny_model(num_hidden_layers=1), seed=seed, **QUICK | settings | own)
    first = trainer.processing_class.encode("yes")[0]
    trainer.train()
    if stem == "OnlineKD":
        assert logged(trainer, "divergence")[-1] < 0.7 * logged(trainer, "divergence")[0]
    else:
        assert fmean(logged(trainer, "reward")[-2:]) > logged(trainer, "reward")[0] + 0.15


@pytest.mark.parametrize(("stem", "options"), VARIANTS)
def test_neither_the_split_nor_a_restart_in_mid_round_matters(stem, options, tmp_path):
    def run(folder, **more):
        settings = QUICK | {"max_steps": 5, "generation_batch_size": 16, "num_iterations": 1, "learning_rate": 0.02}
        return trained(stem, tmp_path / folder, make_rows(kind_for(stem), 5), **settings | options | more)

    whole = run("whole")
    split = run("split", per_device_train_batch_size=2, gradient_accumulation_steps=4, max_generation_rows=3)
    policy = len(start := weights(tiny_model()))
    assert_same_update(weights(split.model)[:policy], weights(whole.model)[:policy], start, tolerance=2e-3)
    run("resumed", callbacks=[StopAt(3)])
    assert torch.equal(weights(run("resumed", resume_from_checkpoint=True).model), weights(whole.model))
    samples = [(tmp_path / folder / "completions.jsonl").read_bytes() for folder in ("whole", "resumed")]
    assert samples[0] == samples[1] != b""
