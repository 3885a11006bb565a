import json
import runpy
import shutil
from pathlib import Path

import pytest

from tests.commands import fails, run
from tests.text import INPUTS, tiny_tokenizer
from tests.training import build, save_tiny
from trl_ext.automation import doctor, onboarding


def onboard(capsys, folder, *words):
    fails(capsys, "onboard", *words, "--output_dir", folder, status=1)
    return json.loads((folder / "onboarding.json").read_bytes())["models"]


@pytest.mark.jobs
def test_real_models_are_tried_mended_or_named(tmp_path, capsys, monkeypatch):
    broken, remote = (save_tiny(tmp_path / name) for name in ("broken", "remote"))
    tokenizer = tiny_tokenizer("{{ raise_exception('never') }}")
    tokenizer.eos_token = tokenizer.pad_token = None
    tokenizer.save_pretrained(broken)
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    Path(remote, "config.json").write_text(json.dumps(config), encoding="utf-8")
    Path(remote, "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')", encoding="utf-8")
    (tmp_path / "models.txt").write_text(f"# ours\n{remote}\n", encoding="utf-8")
    table = onboard(capsys, tmp_path / "out", broken, "--manifest", tmp_path / "models.txt")
    assert table[broken]["remedies"] == ["a new end and pad token", "a plain chat template"]
    assert table[remote]["failure"] == "remote code" and not (tmp_path / "ran").exists()
    flags = "--dataset_name", INPUTS / "pref_chat.jsonl", "--output_dir", tmp_path / "run"
    assert run(capsys, "dpo", "--config", tmp_path / "out" / table[broken]["config"], *flags)["steps"] == 3
    monkeypatch.setattr(onboarding, "run_module", None)  # the table has both, so none is tried again
    assert onboard(capsys, tmp_path / "out", broken, remote) == table


@pytest.mark.parametrize("refuser", ["automation.planning.USABLE", "trainers.room.least_memory"])
def test_a_trial_that_cannot_fit_counts_as_out_of_memory(refuser, tmp_path, monkeypatch):
    monkeypatch.setattr(f"trl_ext.{refuser}", 0 if refuser.endswith("USABLE") else lambda *_: 1e15)
    request = {"model": save_tiny(tmp_path / "model"), "tuning": "full", "overrides": {}}
    (tmp_path / "request.json").write_text(json.dumps(request), encoding="utf-8")
    monkeypatch.setattr("sys.argv", ["trial", str(tmp_path)])
    with pytest.raises(SystemExit):
        runpy.run_module("trl_ext.automation.trial", run_name="__main__")
    result = json.loads((tmp_path / "result.json").read_bytes())
    assert result["failure"] == "memory"
    assert result["error"].startswith("InputError: ") and "needs at least" in result["error"]


def test_a_killed_trial_counts_as_out_of_memory(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(onboarding, "run_module", lambda *_: -9)
    assert onboard(capsys, tmp_path, "./no-model")["./no-model"]["failure"] == "memory"


def test_a_time_out_gets_one_more_try(tiny, tmp_path, capsys):
    entry = onboard(capsys, tmp_path, tiny, "--timeout", 0.05)[tiny]
    assert (entry["failure"], entry["error"]) == ("time-out", "Timed out after 0.1 s.")


@pytest.mark.parametrize(
    ("outcome", "remedies"),
    [
        ({"error": "OutOfMemoryError: CUDA out of memory."}, ["lora with checkpointing", "qlora with checkpointing"]),
        ({"error": "In any words.", "failure": "not finite"}, ["float32, and a tenth of the learning rate"]),
        ({"error": "KeyError: 'odd'"}, []),
    ],
)
def test_remedies_run_out(outcome, remedies, tmp_path, capsys, monkeypatch):
    def failing(model, attempt, *_):
        settings = {"learning_rate": 1, "use_peft": bool(attempt.tuning), "load_in_4bit": attempt.tuning == "qlora"}
        return {"stage": "steps", "settings": settings} | outcome

    monkeypatch.setattr(onboarding, "_try", failing)
    assert onboard(capsys, tmp_path, "./no-model")["./no-model"]["remedies"] == remedies


def test_a_changed_model_is_tried_again_and_edited_settings_stay(tiny, tmp_path, monkeypatch):
    def config_file():
        entry = onboarding.onboard([str(model)], onboarding.OnboardConfig(str(tmp_path)))[str(model)]
        return tmp_path / entry["config"]

    model, tries = shutil.copytree(tiny, tmp_path / "model"), []
    monkeypatch.setattr(onboarding, "_try", lambda *_: tries.append(1) or {"stage": "done", "settings": {"bf16": True}})
    (first := config_file()).write_bytes(b"mine")
    assert config_file() == first and len(tries) == 1
    (model / "chat_template.jinja").write_bytes(b"another")
    assert config_file().read_bytes() == b"bf16: true\n" and first.read_bytes() == b"mine" and len(tries) == 2


@pytest.mark.jobs
def test_the_doctor_finds_a_broken_package(tmp_path, capsys, monkeypatch):
    (tmp_path / "bitsandbytes.py").write_text("raise ImportError('no libcudart')", encoding="utf-8")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(doctor, "EXTRAS", {name: doctor.EXTRAS[name] for name in ("quantization", "vllm", "endpoints")})
    findings = {finding["subject"]: finding for finding in json.loads(fails(capsys, "doctor", "--json", status=1))}
    assert [findings[name]["status"] for name in ("versions", "devices", "sandbox", "openai")] == ["ok"] * 4
    assert "no libcudart" in findings["bitsandbytes"]["detail"] and "pip install" in findings["bitsandbytes"]["fix"]
    assert not (tmp_path / "cache").exists()


def test_a_bug_report_has_the_error_and_no_secret(tmp_path, capsys, monkeypatch):
    secrets = ["hunter2hunter2", "hf_" + "a" * 30, "sk-" + "b" * 30, "/home/alice", "user:pw", str(Path.home()) + "/"]
    monkeypatch.setenv("MY_API_KEY", secrets[0])
    trainer = build("SFT", tmp_path, hub_token="plain-secret")

    def fail(_):
        raise RuntimeError("It broke at {} {} {} {}/data https://{}@host {}x".format(*secrets))

    trainer.batch_loss = fail
    with pytest.raises(RuntimeError):
        trainer.train()
    text = Path(run(capsys, "report", "--bug", tmp_path)["output"]).read_text(encoding="utf-8")
    assert "It broke at" in text and "SFTTrainer" in text
    assert not [secret for secret in [*secrets, "plain-secret"] if secret in text]
