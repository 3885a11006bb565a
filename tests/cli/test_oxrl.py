import json

import pytest
import yaml

import trl_ext
from tests.text import make_rows, user
from tests.training import save_tiny
from trl_ext.cli import oxrl
from trl_ext.cli.flags import options_of
from trl_ext.cli.main import main
from trl_ext.methods import ALIASES, METHODS


@pytest.fixture
def settings(tmp_path):
    rows = [
        {"q": [user(row["prompt"])], "good": row["chosen"], "rejected": row["rejected"]} for row in make_rows("pair")
    ]
    (tmp_path / "rows.json").write_text(json.dumps(rows), encoding="utf-8")
    (held_out := tmp_path / "test.json").write_text(json.dumps([rows[0] | {"q": [user("why")]}]), encoding="utf-8")
    data, model = str(tmp_path / "rows.json"), save_tiny(tmp_path / "model")
    return {
        "run": {
            "experiment_id": "x",
            "checkpoint_dir": str(tmp_path / "run"),
            "ray_master_port": 1,
            "tracking_uri": "",
        },
        "train": {
            "alg_name": "fdpo",
            "lr": "1e-4",
            "betas": [0.8, 0.9],
            "total_number_of_epochs": 2,
            "micro_batches_per_epoch": 4,
            "gradient_accumulation_steps": 2,
            "train_batch_size_per_gpu": 2,
            "lr_scheduler": "WarmupCosineLR",
            "fdpo_divergence": "alpha_divergence",
            "fdpo_alpha": 0.3,
            "simpo_gamma": 1,
        },
        "model": {"name": model, "ref_model": model, "trust_remote_code": True},
        "lora": {"enabled": True, "r": 2, "target_modules": ["q_proj"]},
        "data": {"train_files_path": data, "val_files_path": str(held_out), "prompt_key": "q", "chosen_key": "good"},
        "deepspeed": {"zero_optimization": {"stage": 3}},
    }


def run(command, settings, tmp_path, *flags):
    (tmp_path / "oxrl.yaml").write_text(yaml.safe_dump(settings, sort_keys=False), encoding="utf-8")
    main([command, "--config", str(tmp_path / "oxrl.yaml"), *flags])


def test_a_file_trains_and_its_other_keys_are_named(settings, tmp_path, caplog):
    run("fdpo", settings, tmp_path, "--adam_beta2", "0.95")
    config = json.loads((tmp_path / "run" / "run.json").read_bytes())["config"]
    want = {"learning_rate": 1e-4, "adam_beta1": 0.8, "adam_beta2": 0.95, "max_steps": 4, "lr_scheduler_type": "cosine"}
    want |= {"divergence": "alpha", "alpha": 0.3, "trust_remote_code": False, "eval_steps": 2}
    assert {name: config[name] for name in want} == want
    assert json.loads((tmp_path / "run" / "adapter_config.json").read_bytes())["r"] == 2
    unused = "run.ray_master_port, train.simpo_gamma, model.trust_remote_code, deepspeed.zero_optimization.stage."
    assert f"are not used: {unused}" in caplog.text


@pytest.mark.parametrize(
    ("command", "change", "words"),
    [("dpo", {}, "is for `fdpo`"), ("f_dpo", {"betas": 1}, "betas"), ("dpo", {"alg_name": ""}, "is no method")],
)
def test_a_wrong_file_is_refused(command, change, words, settings, tmp_path, capsys):
    settings["train"] |= change
    with pytest.raises(SystemExit, match="2"):
        run(command, settings, tmp_path)
    assert words in capsys.readouterr().err


@pytest.mark.parametrize(("setting", "name"), oxrl.OWN_SETTINGS.items())
def test_each_renamed_setting_is_an_option_of_its_method(setting, name):
    algorithm = max((it for it in (*METHODS, *ALIASES) if setting.startswith(f"{it}_")), key=len)
    config = getattr(trl_ext, f"{METHODS[ALIASES.get(algorithm, algorithm)].stem}Config")
    assert oxrl.translate({"train": {"alg_name": algorithm, setting: 1}}, None, options_of(config), "file")[name] == 1


def test_a_file_for_reinforcement_learning_trains(settings, tmp_path, caplog):
    settings["train"] = {"alg_name": "rlhf", "total_number_of_epochs": 1, "train_steps_per_epoch": 2, "clip_high": 0.3}
    settings["train"] |= {"kl_coeff": 0.01, "train_batch_size_per_gpu": 5}
    settings["rollout"] = {"n_samples": 3, "max_tokens": 4, "top_k": -1, "rollout_batch_size_per_gpu": 4}
    settings["reward"] = {"reward_func": "default_reward_func"}
    del settings["data"]["chosen_key"]
    run("rlhf", settings, tmp_path, "--max_steps", "2")
    config = json.loads((tmp_path / "run" / "run.json").read_bytes())["config"]
    want = {"num_iterations": 2, "epsilon_high": 0.3, "beta": 0.01, "num_generations": 3, "max_completion_length": 4}
    assert {name: config[name] for name in want} == want
    assert "4 x 3 completions" in caplog.text and "train.train_batch_size_per_gpu" in caplog.text
