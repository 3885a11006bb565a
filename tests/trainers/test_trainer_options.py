"""Options of `Trainer` and of TRL that need more here than being handed on."""

from concurrent.futures import Future
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
import transformers
import trl
from peft import PrefixTuningConfig, PromptEncoderConfig, PromptTuningConfig

import trl_ext
from tests.text import make_rows, under_one_system_prompt
from tests.tiny import tiny_model
from tests.training import StopAt, assert_same_update, build, logged, save_tiny, trained, weights
from trl_ext import InputError
from trl_ext.engine.noise import EmbeddingNoise
from trl_ext.generation.interface import Sampling
from trl_ext.generation.local_model import LocalModel
from trl_ext.runs import checkpoints
from trl_ext.runs.export import export


def test_neftunes_noise_has_the_papers_size():
    noise = EmbeddingNoise(alpha=5.0, length=100, seed=0).at(torch.arange(100), width=400)
    assert noise.abs().max() == pytest.approx(5 / 200, rel=1e-3)
    assert noise.std() == pytest.approx(5 / 200 / 3**0.5, rel=0.02) and noise.mean().abs() < 1e-3


def test_neftune_changes_training_alone_however_the_step_is_split(tmp_path):
    rows = under_one_system_prompt(make_rows("chat_completion"))
    options = {"neftune_noise_alpha": 5.0, "eval_dataset": make_rows("chat_completion", 2, seed=1)}
    noisy, clean = trained("SFT", tmp_path, rows, **options), trained("SFT", tmp_path, rows)
    in_pieces = trained("SFT", tmp_path, rows, max_tokens_per_pack=40, **options)
    assert_same_update(weights(in_pieces.model), weights(noisy.model))
    assert logged(noisy, "loss") != pytest.approx(logged(clean, "loss"), rel=1e-4)
    after = build("SFT", tmp_path, rows, noisy.model, eval_dataset=options["eval_dataset"])
    assert noisy.evaluate()["eval_loss"] == pytest.approx(after.evaluate()["eval_loss"], rel=1e-6)


def test_wrapped_packing_equals_trls(tmp_path):
    options = {"packing": True, "packing_strategy": "wrapped", "max_length": 25, "per_device_train_batch_size": 2}
    options["train_sampling_strategy"] = "sequential"
    ours, theirs = (trained("SFT", tmp_path, make_rows("completion"), library=it, **options) for it in (trl_ext, trl))
    with_loss = [row["input_ids"] for row in theirs.train_dataset if set(row["labels"][1:]) - {-100}]
    assert ours.train_dataset["input_ids"] == with_loss
    assert_same_update(weights(ours.model), weights(theirs.model))


def test_rows_of_one_length_share_a_step(tmp_path):
    rows = [{"input_ids": [5] * length} for length in range(2, 66)]
    trainer = build("SFT", tmp_path, rows, train_sampling_strategy="group_by_length", per_device_train_batch_size=2)
    lengths = np.array([batch["attention_mask"].sum(1).tolist() for batch in trainer.get_train_dataloader()])
    assert sorted(lengths.flat) == list(range(2, 66))
    assert np.abs(np.diff(lengths)).mean() < 7  # at random, a third of the range


@pytest.mark.parametrize(
    "adapter",
    [
        lambda: PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
        lambda: PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=3, encoder_hidden_size=8),
        lambda: PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    ],
)
def test_a_learnt_prompt_trains_as_the_plain_model_and_is_served(adapter, tmp_path):
    base, run, rows = save_tiny(tmp_path / "base"), tmp_path / "run", make_rows("completion")
    trainer, twin = (build("SFT", run, rows, base, peft_config=adapter(), learning_rate=1.0) for _ in range(2))
    model, start = twin.model.eval(), weights(twin.model)
    model.train(not model.active_peft_config.inference_mode)
    model(**next(iter(twin.get_train_dataloader()))).loss.backward()
    torch.optim.SGD(model.parameters(), 1.0).step()
    trainer.train()
    assert_same_update(weights(trainer.model), weights(model), start, 1e-3)

    trainer.save_model()
    served = LocalModel(run)
    answers = served.sample(rows[:2], 1, Sampling(temperature=0.0), 3, seed=0)
    for row, (answer,) in zip(rows, answers, strict=False):
        tokens = torch.tensor([served.tokenizer.encode(row["prompt"]) + answer.tokens])
        logits = model.eval()(input_ids=tokens, attention_mask=torch.ones_like(tokens)).logits
        assert logits[0, -len(answer.tokens) - 1 : -1].argmax(-1).tolist() == answer.tokens
    with pytest.raises(InputError, match="cannot be merged"):
        export(run, tmp_path / "merged")


def test_prompt_tuning_resumes_exactly_under_a_reference(tmp_path):
    def run(name, **options):
        adapter = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
        return trained("DPO", tmp_path / name, peft_config=adapter, per_device_train_batch_size=4, **options)

    run("parts", callbacks=[StopAt(1)])
    whole, resumed = run("whole"), run("parts", resume_from_checkpoint="auto")
    assert logged(whole, "loss")[0] == pytest.approx(np.log(2)) and logged(whole, "grad_norm")[1] > 0
    assert torch.equal(weights(resumed.model), weights(whole.model))


def test_a_checkpoint_is_pushed_once_it_is_sealed_and_the_records_never(tmp_path, monkeypatch):
    pushed, hub = [], MagicMock()

    def upload_folder(folder_path, path_in_repo=None, **_):
        if path_in_repo:
            checkpoints.verify(Path(folder_path))
            pushed.append(path_in_repo)
        (done := Future()).set_result(None)
        return done

    hub.upload_folder, hub.create_repo.return_value.repo_id = upload_folder, "someone/model"
    monkeypatch.setattr(transformers.trainer, "hf_api", lambda: hub)
    options = {"hub_strategy": "all_checkpoints", "save_strategy": "steps", "save_steps": 1, "max_steps": 2}
    trained("SFT", tmp_path).save_model()
    trained("SFT", tmp_path, push_to_hub=True, **options)
    assert {b"earlier/", b"run.json", b"completions.jsonl"} <= set((tmp_path / ".gitignore").read_bytes().split())
    assert pushed == ["checkpoint-1", "checkpoint-2"]


def test_options_that_only_change_the_means_leave_the_update_as_it_is(tmp_path):
    options = {
        "gradient_checkpointing_kwargs": {"selective": True},
        "accelerator_config": {"split_batches": True},
        "average_tokens_across_devices": False,
        "train_sampling_strategy": "batch_rebalance",
        "ddp_static_graph": True,
        "enable_jit_checkpoint": True,
    }
    got, want = (trained("SFT", tmp_path, per_device_train_batch_size=4, **it) for it in (options, {}))
    assert_same_update(weights(got.model), weights(want.model), weights(tiny_model()))
