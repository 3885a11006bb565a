import shutil
from types import SimpleNamespace

import pytest
import torch
from transformers import LlamaConfig
from trl import ModelConfig, get_peft_config

import trl_ext
from tests.commands import fails, run, write_jsonl
from tests.media.models import tiny_multimodal
from tests.text import INPUTS, make_rows
from tests.training import save_tiny
from trl_ext.automation import planning, training
from trl_ext.cli.main import main
from trl_ext.models.memory import Shape
from trl_ext.models.trainable import add_adapter


@pytest.fixture
def big(tmp_path):
    """The config of Llama 3 8B, under a name that says otherwise."""
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_key_value_heads": 8}
    LlamaConfig(vocab_size=128256, **sizes).save_pretrained(tmp_path / "model-135M")
    return tmp_path / "model-135M"


def test_sizes_come_from_the_config(big):
    shape = Shape.of(str(big))
    assert (shape.weights, shape.adapter) == (8_030_261_248, 41_943_040)


@pytest.mark.jobs
@pytest.mark.parametrize(
    ("gpus", "memory", "words"),
    [(8, 80, "Full training of 8.03B parameters under ZeRO-2"), (1, 80, "LoRA of"), (1, 16, "QLoRA of")],
)
def test_a_plan_follows_the_hardware(gpus, memory, words, big, capsys):
    plan = run(capsys, "plan", big, "--gpus", gpus, "--gpu_memory", memory)
    assert plan["summary"].startswith(words) and sum(plan["memory"].values()) < memory


@pytest.fixture
def t4(monkeypatch):
    """Only the plan sees it. A CUDA build of torch would otherwise take the count for a device that it can use."""
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(planning, "has_fast_fp16_alone", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda *_: False)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=16e9))
    monkeypatch.setattr(training, "_gpus", lambda _: 1)


@pytest.mark.jobs
def test_a_t4_is_planned_for_in_fp16(big, t4, capsys):
    plan = run(capsys, "plan", big)
    assert {"bf16": False, "fp16": True, "dtype": "float16"}.items() <= plan["settings"].items()
    assert plan["memory"] == run(capsys, "plan", big, "--precision", "bf16")["memory"]
    sharded = run(capsys, "plan", big, "--gpus", 8, "--gpu_memory", 32)["settings"]
    assert sharded["deepspeed"]["fp16"] == {"enabled": "auto"} and "bf16" not in sharded["deepspeed"]


@pytest.mark.parametrize(("flags", "dtype"), [([], "float16"), (["--bf16", "false"], None), (["--bf16"], "bfloat16")])
def test_the_users_precision_shapes_the_plan(flags, dtype, t4, tiny, capsys):
    chosen = run(capsys, "train", tiny, "--dataset_name", INPUTS / "pref_chat.jsonl", "--use_peft", "--dry_run", *flags)
    assert (chosen.get("dtype"), chosen.get("fp16", False)) == (dtype, dtype == "float16")


def test_the_noted_settings_are_this_runs_and_replace_no_file(tmp_path):
    path = tmp_path / "settings.yaml"
    for steps in (1, 2):  # the first run saved no weights
        training.note_choice("sft", {"output_dir": str(tmp_path), "max_steps": steps})
    assert b"max_steps: 2" in path.read_bytes() and b"max_steps: 1" in (tmp_path / "earlier/1" / path.name).read_bytes()
    path.write_bytes(b"mine")
    with pytest.raises(trl_ext.InputError, match="would overwrite"):
        training.note_choice("sft", {"output_dir": str(tmp_path)})
    assert path.read_bytes() == b"mine"


def test_a_model_without_attention_has_a_plan(tmp_path, capsys):
    assert run(capsys, "plan", save_tiny(tmp_path / "mamba", "mamba"), "--method", "sft")


def test_a_planned_adapter_reaches_each_layer_of_a_multimodal_hybrid_and_no_encoder(tmp_path, capsys):
    model, _ = tiny_multimodal("qwen3_5")
    model.config.save_pretrained(tmp_path)
    targets = run(capsys, "plan", tmp_path, "--tuning", "lora")["settings"]["lora_target_modules"]
    model = add_adapter(model, get_peft_config(ModelConfig(use_peft=True, lora_target_modules=targets)), [])
    adapted = [name for name, module in model.named_modules() if hasattr(module, "lora_A")]
    assert {name.rpartition(".")[2] for name in adapted} >= {"in_proj_qkv", "q_proj", "v_proj", "down_proj"}
    assert all(".language_model." in name for name in adapted)


def test_a_model_that_cannot_fit(big, capsys):
    assert "needs at least" in fails(capsys, "plan", big, "--gpu_memory", 4)


@pytest.mark.parametrize("tuning", ["full", "lora", "qlora"])
def test_a_plan_trains(tuning, tiny, tmp_path, capsys):
    main(["plan", tiny, "--method", "dpo", "--tuning", tuning, "--output", plan := str(tmp_path / "plan.yaml")])
    data = INPUTS / "pref_chat.jsonl"
    assert run(capsys, "dpo", "--config", plan, "--dataset_name", data, "--output_dir", tmp_path / "run")["steps"] == 3
    assert (tmp_path / "run/adapter_config.json").exists() == (tuning != "full")
    assert "may hold your edits" in fails(capsys, "plan", tiny, "--output", plan)


@pytest.mark.parametrize(
    ("rows", "wanted"),
    [
        (make_rows("chat_pair"), {"method": "dpo"}),
        (make_rows("labelled"), {"method": "kto", "as_chat": True}),
        (make_rows("messages"), {"method": "sft"}),
        (make_rows("text"), {"method": "cpt"}),
        ([{"prompt": "1+1", "answer": "2"}], {"method": "grpo", "reward_funcs": ["gsm8k"]}),
        ([{"prompt": "which", "answer": "B"}], {"method": "grpo", "reward_funcs": ["mcqa"]}),
    ],
)
def test_the_layout_chooses_the_method(rows, wanted, tiny, tmp_path, capsys):
    chosen = run(capsys, "train", tiny, "--dataset_name", write_jsonl(tmp_path / "rows.jsonl", rows), "--dry_run")
    assert wanted.items() <= chosen.items()


def test_three_lines(tiny, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    source = write_jsonl(
        tmp_path / "gsm8k.jsonl", [{"question": f"{n}+1", "answer": f"So.\n#### {n + 1}"} for n in range(8)]
    )
    prepare = training.prepare_recipe
    monkeypatch.setattr(training, "prepare_recipe", lambda *given, **options: prepare(*given, str(source), **options))
    trainer = trl_ext.train(tiny, task="math", max_completion_length=4)
    assert type(trainer).__name__ == "GRPOTrainer" and trainer.state.global_step == 3
    assert "Chose grpo, for the task math" in caplog.text and "- gsm8k" in caplog.text
    shutil.copy("outputs/tiny-math/settings.yaml", "again.yaml")
    main(["grpo", "--config", "again.yaml", "--output_dir", "again"])
    first, again = (tmp_path / name / "model.safetensors" for name in ("outputs/tiny-math", "again"))
    assert first.read_bytes() == again.read_bytes()


def test_what_cannot_be_chosen(tiny, tmp_path, capsys):
    assert "Did you mean `math`" in fails(capsys, "train", tiny, "--task", "maths")
    prompts = write_jsonl(tmp_path / "rows.jsonl", make_rows("prompt"))
    assert "Give `reward_funcs`" in fails(capsys, "train", tiny, "--dataset_name", prompts)
