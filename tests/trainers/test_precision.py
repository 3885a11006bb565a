"""Which dtype the weights are held in, and runs that cannot fit."""

import math

import pytest
import torch
from peft import LoraConfig
from transformers import LlamaConfig

from tests.text import tiny_tokenizer
from tests.tiny import relative_error
from tests.training import StopAt, build, logged, trained, weights
from trl_ext import DPOConfig, InputError
from trl_ext.runs.merging import load_trained
from trl_ext.step.half.rounding import widen
from trl_ext.step.half.updates import REMAINDER
from trl_ext.trainers import precision, room, run_config
from trl_ext.trainers.model_loader import ModelLoader

IN_BF16 = {"bf16": True, "model_init_kwargs": {"dtype": "bfloat16"}}
LEARN = {"optim": "adamw_torch", "learning_rate": 0.01, "max_steps": 4}
LORA = LoraConfig(r=4)


@pytest.fixture
def gpu_of(monkeypatch):
    def pretend(gigabytes):
        for module in (precision, room):
            monkeypatch.setattr(module, "total_memory", lambda device: gigabytes * 1e9)

    return pretend


@pytest.fixture
def precision_for_8b(tmp_path):
    """The folder has the config of Llama 3 8B and no weights, so nothing can have been loaded."""
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_key_value_heads": 8}
    LlamaConfig(vocab_size=128256, **sizes).save_pretrained(tmp_path)

    def choose(peft_config=None, **options):
        args = DPOConfig(str(tmp_path / "run"), use_cpu=True, **options)
        chosen = ModelLoader(args, tmp_path, None, peft_config, False, torch.optim.AdamW).precision
        return chosen.dtype, chosen.float32_weights

    return choose


def dtypes(model, trainable):
    return {weight.dtype for weight in model.parameters() if weight.requires_grad == trainable}


@pytest.mark.parametrize(
    ("gigabytes", "options", "wanted"),
    [
        (280, {"bf16": True}, ("float32", True)),
        (85, {"bf16": True}, ("bfloat16", False)),
        (280, IN_BF16, (None, False)),
        (280, IN_BF16 | {"float32_weights": True}, (None, True)),
        (24, {"bf16": True, "peft_config": LORA}, ("bfloat16", True)),
        (24, {"fp16": True, "peft_config": LORA}, ("float16", True)),
        (85, {"bf16": True, "peft_config": LoraConfig(init_lora_weights="pissa")}, ("float32", True)),
    ],
)
def test_the_dtype_follows_the_card_and_the_user(gigabytes, options, wanted, gpu_of, precision_for_8b):
    gpu_of(gigabytes)
    assert precision_for_8b(**options) == wanted


@pytest.mark.parametrize(
    ("gigabytes", "options", "words"),
    [
        (85, {"bf16": True, "float32_weights": True}, r"at least 128\.5 GB.*--no_float32_weights.*--use_peft"),
        (40, {"bf16": True}, r"at least 72\.3 GB.*To make it fit: train an adapter"),
        (15, {"fp16": True, "peft_config": LORA}, r"at least 16\.1 GB.*--load_in_4bit"),
    ],
)
def test_what_cannot_fit_is_refused_with_the_cure(gigabytes, options, words, gpu_of, precision_for_8b):
    gpu_of(gigabytes)
    with pytest.raises(InputError, match=words):
        precision_for_8b(**options)


def test_the_refusal_comes_before_any_row_is_read(gpu_of, tiny, tmp_path):
    gpu_of(1e-6)
    with pytest.raises(InputError, match="To make it fit"):
        build("DPO", tmp_path, [{"no": "pair"}], tiny)


@pytest.mark.parametrize(("options", "wanted"), [({}, True), ({"bf16": False}, False), ({"use_cpu": True}, False)])
def test_a_t4_computes_in_fp16_unless_told_not_to(options, wanted, tmp_path, monkeypatch):
    monkeypatch.setattr(run_config, "has_fast_fp16_alone", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda *_: False)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    config = DPOConfig(str(tmp_path), **options)
    assert (config.fp16, config.bf16) == (wanted, False)


def assert_bf16_weights_follow_float32_ones(tiny, folder, **options):
    options = IN_BF16 | LEARN | {"learning_rate": 1e-5, "model": tiny} | options
    half, wide = (build("SFT", folder, float32_weights=raised, **options) for raised in (False, True))
    start = weights(wide.model)
    half.train()
    wide.train()
    exact = [widen(one.data, half.optimizer.state[one][REMAINDER]).flatten() for one in half.model.parameters()]
    assert dtypes(half.model, trainable=True) == {torch.bfloat16}
    assert relative_error(torch.cat(exact) - start, weights(wide.model) - start) < 0.25


def test_bf16_weights_follow_float32_ones_at_a_small_rate(tiny, tmp_path):
    assert_bf16_weights_follow_float32_ones(tiny, tmp_path)


@pytest.mark.gpu
def test_they_do_on_a_gpu(tiny, tmp_path):
    assert_bf16_weights_follow_float32_ones(tiny, tmp_path, use_cpu=False, optim="adamw_torch_fused")


@pytest.mark.jobs
@pytest.mark.parametrize("optim", ["adamw_torch_fused", "adamw_bnb_8bit"])
def test_bf16_weights_resume_exactly_even_where_the_default_has_changed(optim, tiny, tmp_path, gpu_of, monkeypatch):
    options = LEARN | {"bf16": True, "model": tiny, "optim": optim}
    gpu_of(0.01)
    whole = trained("DPO", tmp_path / "whole", **options)
    assert dtypes(whole.model, trainable=True) == {torch.bfloat16} and logged(whole, "loss")[-1] < 0.6
    trained("DPO", tmp_path / "run", callbacks=[StopAt(2)], **options)
    gpu_of(80)
    resumed = build("DPO", tmp_path / "run", **options)
    assert dtypes(resumed.model, trainable=True) == {torch.float32}
    resumed.train(resume_from_checkpoint=True)
    assert torch.equal(weights(resumed.model), weights(whole.model))


@pytest.mark.jobs
def test_loading_again_for_a_checkpoint_keeps_the_tokens_that_a_template_brought(tiny, tmp_path):
    source = tiny_tokenizer()
    source.add_tokens(["<new>"])
    source.save_pretrained(tmp_path / "template")
    options = LEARN | {"model": tiny, "chat_template_path": str(tmp_path / "template")}
    trained("SFT", tmp_path, peft_config=LoraConfig(r=4), callbacks=[StopAt(2)], **options)
    resumed = trained("SFT", tmp_path, peft_config=LoraConfig(r=4), bf16=True, resume_from_checkpoint=True, **options)
    assert resumed.state.global_step == 4 and dtypes(resumed.model, trainable=False) == {torch.float32}


@pytest.mark.parametrize(("flag", "half"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_an_adapter_trains_over_a_half_precision_base_and_loads_over_the_same(flag, half, tiny, tmp_path):
    trainer = trained("DPO", tmp_path, model=tiny, peft_config=LoraConfig(r=4), **LEARN | {flag: True})
    assert (dtypes(trainer.model, trainable=False), dtypes(trainer.model, trainable=True)) == ({half}, {torch.float32})
    assert logged(trainer, "loss")[0] == pytest.approx(math.log(2), abs=2e-3) and logged(trainer, "loss")[-1] < 0.68
    trainer.save_model()
    assert torch.equal(weights(load_trained(tmp_path, {})), weights(trainer.model))
