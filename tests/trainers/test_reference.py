import math
import os
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import FalconConfig, FalconForCausalLM

from tests.text import OTHER_END, make_rows, tiny_tokenizer
from tests.tiny import VOCABULARY, plain_logps, tiny_model
from tests.training import assert_same_update, build, logged, save_tiny, trained, weights
from trl_ext import InputError
from trl_ext.step.batch import Step
from trl_ext.step.runner import StepRunner


def trained_adapter(**options):
    return get_peft_model(tiny_model("qwen2"), LoraConfig(r=4, init_lora_weights=False, **options))


def reference_logps(trainer, rows):
    return trainer.steps.make_step(list(trainer.training_data.prepare(rows, "rows")), 8).per_token["reference"]


def plain(trainer, model, rows):
    return torch.cat(
        [plain_logps(model, s) for s in Step(list(trainer.training_data.prepare(rows, "rows"))).sequences]
    ).detach()


@pytest.fixture
def passes(monkeypatch):
    """How many examples each pass without gradients scores."""
    sizes, score = [], StepRunner.score
    monkeypatch.setattr(
        StepRunner, "score", lambda self, step, *a, **k: sizes.append(len(step.examples)) or score(self, step, *a, **k)
    )
    return sizes


@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_the_loss_against_an_explicit_reference(smoothing, tmp_path):
    policy, reference = tiny_model(), tiny_model("qwen3")
    trainer = trained("DPO", tmp_path, ref_model=reference, label_smoothing=smoothing)
    ratios = [
        [plain_logps(policy, s).sum() - plain_logps(reference, s).sum() for s in e.sequences]
        for e in trainer.train_dataset
    ]
    logits = 0.1 * torch.stack([chosen - rejected for chosen, rejected in ratios])
    want = F.binary_cross_entropy_with_logits(logits, torch.full_like(logits, 1 - smoothing))
    assert logged(trainer, "loss") == pytest.approx([want.item()], rel=1e-4)


@pytest.mark.parametrize(
    "make",
    [
        lambda: tiny_model(attention_dropout=0.1),
        lambda: tiny_model("gpt2", attn_pdrop=0.1, resid_pdrop=0.1, embd_pdrop=0.1),
        lambda: FalconForCausalLM(
            FalconConfig(
                hidden_size=32,
                num_attention_heads=4,
                num_hidden_layers=1,
                vocab_size=VOCABULARY,
                attention_dropout=0.1,
                hidden_dropout=0.1,
            )
        ),
        lambda: trained_adapter(),
    ],
)
def test_the_first_loss_is_ln_2_despite_dropout_or_a_trained_adapter(make, tmp_path):
    assert logged(trained("DPO", tmp_path, model=make()), "loss") == pytest.approx([math.log(2)], abs=1e-6)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("kind", ["full", "adapter"])
def test_the_reference_does_not_move(kind, stream, tmp_path):
    def make():
        return tiny_model() if kind == "full" else trained_adapter(bias="all", modules_to_save=["lm_head"])

    rows, unseen = Dataset.from_list(make_rows("chat_pair")), make_rows("chat_pair", seed=1)
    model = save_tiny(tmp_path / "model") if kind == "full" and not stream else make()
    trainer = trained("DPO", tmp_path, rows.to_iterable_dataset() if stream else rows, model, max_steps=2)
    for some in (rows, unseen):
        torch.testing.assert_close(reference_logps(trainer, some), plain(trainer, make(), some))
    assert not torch.allclose(plain(trainer, trainer.model, unseen), plain(trainer, make(), unseen), atol=1e-3)


def test_a_lost_reference_is_an_error_and_never_the_trained_model(tmp_path):
    with pytest.raises(InputError, match="ref_model"):
        trained("DPO", tmp_path).evaluate(make_rows("chat_pair", seed=1))
    path = save_tiny(tmp_path / "model")
    trainer = trained("DPO", tmp_path, model=path)
    trainer.save_model(path)
    with pytest.raises(InputError, match="are not those in"):
        trainer.evaluate(make_rows("chat_pair", seed=1))


def test_only_the_rows_that_the_run_uses_are_scored_and_only_once(tmp_path, passes):
    rows = make_rows("chat_pair", 40)
    trained("DPO", tmp_path, rows, max_steps=2)
    assert passes == [8, 8]
    trained("DPO", tmp_path, rows, num_train_epochs=3)
    assert passes == [8] * 5


@pytest.mark.parametrize(
    "change",
    [
        lambda: {"model": tiny_model(initializer_range=0.1)},
        lambda: {"model": tiny_model(rms_norm_eps=0.1)},
        lambda: {"model": trained_adapter()},
        lambda: {"ref_model": tiny_model("qwen3")},
        lambda: {"tokenizer": tiny_tokenizer(OTHER_END)},
        lambda: {"max_length": 40},
        lambda: {"bf16": True},
    ],
)
def test_a_change_misses_the_cache(change, tmp_path, passes):
    first, again = trained("DPO", tmp_path), trained("DPO", tmp_path)
    assert len(passes) == 1 and torch.equal(weights(first.model), weights(again.model))
    trained("DPO", tmp_path, **change())
    assert len(passes) == 2


def test_a_damaged_cache_is_computed_again(tmp_path, passes):
    first = trained("DPO", tmp_path)
    (file,) = Path(os.environ["TRL_EXT_CACHE"]).glob("reference/*.sqlite")
    entry = reference_logps(first, make_rows("chat_pair"))[:2].numpy().tobytes()
    for count, damaged in enumerate([file.read_bytes().replace(entry, bytes(8)), b"no database" * 99], 2):
        file.write_bytes(damaged)
        assert torch.equal(weights(trained("DPO", tmp_path).model), weights(first.model))
        assert len(passes) == count


def test_a_stream_gives_the_update_of_the_cached_reference(tmp_path):
    rows = Dataset.from_list(make_rows("chat_pair", 11))
    options = {
        "max_steps": 3,
        "train_sampling_strategy": "sequential",
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": 2,
    }
    fixed, streamed = (trained("DPO", tmp_path, data, **options) for data in (rows, rows.to_iterable_dataset()))
    assert_same_update(weights(streamed.model), weights(fixed.model))


@pytest.mark.parametrize("make", [tiny_model, trained_adapter])
def test_one_sync_gives_the_stated_blend(make, tmp_path):
    trainer = trained(
        "DPO", tmp_path, model=make(), sync_ref_model=True, ref_model_sync_steps=1, ref_model_mixup_alpha=0.25
    )
    blend, rows = make(), make_rows("chat_pair")
    torch.nn.utils.vector_to_parameters(0.75 * weights(blend) + 0.25 * weights(trainer.model), blend.parameters())
    torch.testing.assert_close(reference_logps(trainer, rows), plain(trainer, blend, rows))


def test_references_that_cannot_work_are_refused(tmp_path):
    model = tiny_model()
    for options, words in [
        ({"sync_ref_model": True, "precompute_ref_log_probs": True}, "stale"),
        ({"model": model, "ref_model": model}, "being trained"),
        ({"model": model, "ref_model": model, "peft_config": LoraConfig()}, "being trained"),
        ({"ref_model": tiny_model(vocab_size=100)}, "vocabulary"),
        ({"ref_model": tiny_model("qwen3"), "sync_ref_model": True}, "same weights"),
    ]:
        with pytest.raises(InputError, match=words):
            build("DPO", tmp_path, **options)
