"""A method's defaults never change what another option means."""

import inspect
import json
from dataclasses import replace

import pytest
import torch

import trl_ext
from tests.training import ONLINE, StopAt, trained, weights
from trl_ext import InputError
from trl_ext.trainers.losses.policy import PolicyLoss
from trl_ext.trainers.online.policy_config import LOSS_TYPES, PolicyConfig

PRESETS = [stem for stem in ONLINE if issubclass(getattr(trl_ext, f"{stem}Config"), PolicyConfig)]


def config(stem, **options):
    return getattr(trl_ext, f"{stem}Config")("unused", use_cpu=True, **options)


@pytest.mark.parametrize("stem", PRESETS)
def test_each_loss_has_its_own_parameters_under_each_preset(stem):
    for loss_type in LOSS_TYPES:
        args = config(stem, loss_type=loss_type)
        options, parameters = args.loss_options(), inspect.signature(args.loss).parameters
        wanted = {name: parameters[name].default for name in options}
        if stem == "DAPO" and args.loss.__name__ in ("ppo_clip", "clip_cov"):
            wanted["clip_high"] = 0.28
        assert options == wanted, loss_type


@pytest.mark.parametrize(
    ("stem", "options", "bounds"),
    [
        ("GRPO", {"loss_type": "dppo_kl", "epsilon": 0.2}, (0.2, 0.2)),
        ("DAPO", {"loss_type": "dppo_kl", "epsilon_high": 0.28}, (0.05, 0.28)),
        ("DAPO", {"epsilon": 0.1}, (0.1, 0.28)),
        ("DAPO", {"epsilon_high": None}, (0.2, 0.2)),
        ("DAPO", {"loss_type": "cispo", "epsilon_high": 3.0}, (None, 2)),
        ("DAPO", {"advantage_estimator": "gdpo"}, (0.2, 0.28)),
        ("GSPO", {"epsilon": 0.2}, (0.2, 0.2)),
    ],
)
def test_a_bound_that_is_given_wins(stem, options, bounds):
    found = config(stem, **options).loss_options()
    assert (found["clip_low"], found["clip_high"]) == bounds


def test_a_copy_with_another_loss_takes_that_losss_bounds():
    assert replace(config("GSPO"), loss_type="dppo_kl").loss_options() == {"clip_low": 0.05, "clip_high": 0.05}


@pytest.mark.parametrize(
    ("stem", "options", "words"),
    [
        ("RLOO", {"advantage_estimator": "gdpo"}, "`kl_in_reward` must be false for gdpo"),
        ("GRPO", {"epsilon": 0.1, "loss_kwargs": {"clip_low": 0.3}}, "Give it once"),
    ],
)
def test_an_option_that_would_be_dropped_is_refused(stem, options, words):
    with pytest.raises(InputError, match=words):
        config(stem, **options)


def test_a_run_of_the_first_release_keeps_its_bounds(tmp_path, monkeypatch):
    def run(folder, **more):
        options = {"loss_type": "cispo", "dynamic_sampling": False, "max_steps": 2}
        return trained("DAPO", tmp_path / folder, **options | more)

    whole = run("whole", epsilon_high=0.28)
    with monkeypatch.context() as patch:
        patch.setattr(PolicyLoss, "pinned_settings", lambda self: {})
        run("old", epsilon_high=0.28, callbacks=[StopAt(1)])
    assert torch.equal(weights(run("old", resume_from_checkpoint=True).model), weights(whole.model))
    assert json.loads((tmp_path / "old" / "run.json").read_bytes())["config"]["epsilon_high"] == 0.28
    run("new", epsilon_high=0.28, callbacks=[StopAt(1)])
    with pytest.raises(InputError, match="`epsilon_high` was 0.28"):
        run("new", resume_from_checkpoint=True)
