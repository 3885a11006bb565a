"""What is exported, resumed or compared is the model that trained."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from tests.text import make_rows
from tests.tiny import tiny_model
from tests.training import StopAt, build, save_tiny, trained
from trl_ext import InputError
from trl_ext.generation.local_model import LocalModel
from trl_ext.models import loading
from trl_ext.runs.export import export
from trl_ext.runs.origin import base_of, folders_needed
from trl_ext.runs.record import read_run

TOKENS = torch.arange(10, 40)[None]


@pytest.fixture(autouse=True)
def base(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    return save_tiny("base")


def lora(**options):
    return LoraConfig(r=4, target_modules=["q_proj", "v_proj"], **options)


def saved(folder, model, method="SFT", **options):
    trainer = trained(method, folder, model=model, learning_rate=0.5, **options)
    trainer.save_model()
    return trainer


@torch.no_grad()
def logits(model):
    model = AutoModelForCausalLM.from_pretrained(model) if isinstance(model, Path) else model
    return model.eval()(input_ids=TOKENS).logits


def assert_exports_as(run, wanted):
    got = logits(export(Path(run), Path(f"{run}-export")).output)
    torch.testing.assert_close(got, wanted, atol=1e-4, rtol=1e-4)


def save_another(folder):
    model = tiny_model()
    model.model.norm.weight.data[0] += 1e-3
    model.save_pretrained(folder)


def test_a_base_is_found_by_its_content(tmp_path, monkeypatch):
    wanted = logits(saved("run", "base", peft_config=lora()).model)
    moved = (tmp_path / "project").rename(tmp_path / "moved")
    monkeypatch.chdir(tmp_path)
    save_another("base")
    assert_exports_as("moved/run", wanted)
    assert base_of("moved/run") == str(moved / "base") and moved / "base" in folders_needed(moved / "run")
    save_another(moved / "base")
    for use in (lambda: LocalModel("moved/run").model, lambda: base_of("moved/run")):
        with pytest.raises(InputError, match="has other weights now"):
            use()


def test_an_adapter_over_a_merged_one_keeps_both():
    first = saved("first", "base", peft_config=lora()).model.merge_and_unload()
    start = logits(first)
    second = saved("second", first, peft_config=lora())
    assert_exports_as("second", logits(second.model))
    torch.testing.assert_close(logits(Path(base_of("second"))), start)
    torch.testing.assert_close(logits(Path("second")), logits(second.model))  # in plain transformers too


@pytest.mark.jobs
def test_an_adapter_over_a_merged_quantised_one_keeps_both():
    quantised = AutoModelForCausalLM.from_pretrained("base", quantization_config=BitsAndBytesConfig(load_in_4bit=True))
    first = saved("first", quantised, peft_config=lora()).model
    assert not list(Path("first").glob("base-*"))
    second = saved("second", first.merge_and_unload(), peft_config=lora())
    torch.testing.assert_close(logits(LocalModel("second").model), logits(second.model), atol=1e-3, rtol=1e-3)


def test_an_initialisation_that_rewrites_the_base_is_exported_and_resumed():
    options = {"peft_config": lora(init_lora_weights="pissa_niter_2"), "max_steps": 2}
    whole = saved("whole", "base", **options)
    assert_exports_as("whole", logits(whole.model))
    torch.testing.assert_close(logits(LocalModel(base_of("whole")).model), logits(Path("base")), atol=1e-4, rtol=1e-4)
    options["peft_config"] = lora(init_lora_weights="pissa_niter_2")
    trained("SFT", "run", model="base", learning_rate=0.5, callbacks=[StopAt(1)], **options)
    options["peft_config"] = lora(init_lora_weights="pissa_niter_2")
    saved("run", "base", resume_from_checkpoint=True, **options)
    assert_exports_as("run", logits(whole.model))


@pytest.mark.parametrize("has_default", [False, True])
def test_a_named_adapter_is_exported_as_the_best_that_it_was(has_default):
    model = get_peft_model(AutoModelForCausalLM.from_pretrained("base"), lora(), adapter_name="mine")
    if has_default:
        model.add_adapter("default", lora(init_lora_weights=False))
    best = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 1, "save_steps": 1}
    best |= {"load_best_model_at_end": True, "metric_for_best_model": "eval_num_tokens", "greater_is_better": False}
    held_out = Dataset.from_list(make_rows("chat_completion", 2, seed=5))
    trainer = trained("SFT", "run", model=model, max_steps=2, eval_dataset=held_out, **best)
    assert export(Path("run"), Path("unsaved")).source.name == "checkpoint-1"
    trainer.save_model()
    assert_exports_as("run", logits(Path("unsaved")))
    assert read_run(Path("run"))["model_step"] == 1 and "Steps: 1\n" in Path("run-export/README.md").read_text("utf-8")
    assert not list(Path("run").glob("base-*"))


@pytest.mark.parametrize("is_loaded", [False, True])
def test_a_runs_base_has_the_earlier_adapter(is_loaded):
    wanted = logits(saved("sft", "base", peft_config=lora()).model)
    plain = AutoModelForCausalLM.from_pretrained("base")
    saved("dpo", PeftModel.from_pretrained(plain, "sft", is_trainable=True) if is_loaded else "sft", "DPO")
    torch.testing.assert_close(logits(LocalModel(base_of("dpo")).model), wanted)


def test_a_model_that_changed_in_memory_has_no_base():
    first = saved("first", AutoModelForCausalLM.from_pretrained("base"))
    saved("second", first.model)
    assert base_of("first") == str(Path("base").resolve()) and base_of("second") is None


def test_a_changed_config_goes_with_the_adapter():
    trainer = saved("run", "base", peft_config=lora(), model_init_kwargs={"rms_norm_eps": 0.5})
    assert_exports_as("run", logits(trainer.model))


def test_a_model_that_loads_as_another_is_refused():
    saved("run", "base", peft_config=lora(), save_strategy="steps", save_steps=1)
    config = json.loads(Path("base/config.json").read_bytes())
    Path("base/config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.5}), encoding="utf-8")
    resume = {"model": "base", "peft_config": lora(), "learning_rate": 0.5, "resume_from_checkpoint": True}
    for use in (
        lambda: export(Path("run"), Path("out")),
        lambda: LocalModel("run").model,
        lambda: trained("SFT", "run", **resume),
    ):
        with pytest.raises(InputError, match="not the one that trained"):
            use()


def test_a_damaged_saved_model_is_refused():
    saved("run", "base")
    tensors = load_file("run/model.safetensors")
    tensors["model.embed_tokens.weight"][-1] = 0  # no test sentence would find it
    save_file(tensors, "run/model.safetensors")
    with pytest.raises(InputError, match=r"model\.safetensors is damaged"):
        export(Path("run"), Path("out"))


def test_resuming_takes_the_same_weights_anywhere_and_no_others():
    trained("SFT", "run", model="base", max_steps=2, callbacks=[StopAt(1)])
    shutil.copytree("base", "copy")
    save_another("base")
    options = {"max_steps": 2, "resume_from_checkpoint": "auto"}
    with pytest.raises(InputError, match="`base` is another model"):
        trained("SFT", "run", model="base", **options)
    with pytest.raises(InputError, match="`lr_scheduler_type` was 'constant'"):
        trained("SFT", "run", model="copy", lr_scheduler_type="cosine", **options)
    assert trained("SFT", "run", model="copy", **options).state.global_step == 2
    assert base_of("run") == str(Path("copy").resolve())


def test_the_policys_revision_is_not_the_references(monkeypatch):
    load, revisions = loading.load_model, {}

    def watched(name, options, *arguments, **others):
        revisions[name] = options.get("revision")
        return load(name, options, *arguments, **others)

    monkeypatch.setattr(loading, "load_model", watched)
    build("DPO", "run", model="base", ref_model=save_tiny("other"), model_init_kwargs={"revision": "v2"})
    assert revisions == {"base": "v2", "other": None}


def test_resuming_takes_the_same_teacher_anywhere_and_no_other():
    options = {"max_steps": 2, "resume_from_checkpoint": "auto"}
    trained("KD", "run", teacher_model_name_or_path="base", callbacks=[StopAt(1)], **options)
    shutil.copytree("base", "copy")
    save_another("base")
    with pytest.raises(InputError, match="teacher's weights"):
        trained("KD", "run", teacher_model_name_or_path="base", **options)
    assert trained("KD", "run", teacher_model_name_or_path="copy", **options).state.global_step == 2
