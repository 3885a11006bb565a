"""A reference that is scored in windows, between the steps, gives the run of one that is scored all at once."""

import gc
import shutil
import weakref

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import TrainerCallback

from tests.text import make_rows
from tests.tiny import tiny_model
from tests.training import StopAt, build, logged, trained, weights
from trl_ext.models import identity, loading
from trl_ext.step import reference_scores
from trl_ext.step.runner import StepRunner

RUN = {"per_device_train_batch_size": 2, "num_train_epochs": 2}


@pytest.fixture
def short_windows(monkeypatch, tmp_path):
    """From when this is called, each window has one step, and the cache starts empty."""

    def begin():
        shutil.rmtree(tmp_path / "cache", ignore_errors=True)
        for name in ("FIRST_WINDOW_SECONDS", "WINDOW_SECONDS"):
            monkeypatch.setattr(reference_scores, name, -1)

    return begin


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("DPO", dict),
        ("KTO", dict),
        ("DPO", lambda: {"peft_config": LoraConfig(r=4)}),
        ("DPO", lambda: {"model": tiny_model().bfloat16(), "bf16": True}),
        ("DPO", lambda: {"model": tiny_model(attention_dropout=0.3), "disable_dropout": False}),
    ],
)
def test_windows_change_no_bit(method, options, short_windows, tmp_path):
    held_out = Dataset.from_list(make_rows("chat_pair", 3, seed=1))
    common = RUN | {"rows": make_rows("chat_pair", 5), "eval_dataset": held_out, "eval_strategy": "epoch"}
    at_once = trained(method, tmp_path, **common, **options())
    short_windows()
    in_windows = trained(method, tmp_path, **common, **options())
    assert torch.equal(weights(in_windows.model), weights(at_once.model))
    assert logged(in_windows, "eval_loss") == logged(at_once, "eval_loss") != []


def test_step_1_waits_for_one_window_and_no_row_is_scored_twice(short_windows, tmp_path, monkeypatch):
    events, score = [], StepRunner.score
    monkeypatch.setattr(StepRunner, "score", lambda *arguments: events.append("score") or score(*arguments))

    class NoteSteps(TrainerCallback):
        def on_step_end(self, *_, **__):
            events.append("step")

    short_windows()
    trained("DPO", tmp_path, make_rows("chat_pair", 6), callbacks=[NoteSteps()], **RUN)
    assert events == ["score", "step"] * 3 + ["step"] * 3


@pytest.mark.jobs
@pytest.mark.parametrize("from_checkpoint", [False, True])
def test_a_run_resumes_exactly_between_windows(from_checkpoint, short_windows, tiny, tmp_path):
    """In half precision, a row's scores depend on the rows that it is packed with."""
    options = RUN | {"bf16": True, "model_init_kwargs": {"dtype": "bfloat16"}}
    unbroken = trained("DPO", tmp_path / "unbroken", model=tiny, **options)
    short_windows()
    trained("DPO", tmp_path, model=tiny, callbacks=[StopAt(2)], **options)
    short_windows()
    model = str(tmp_path / "checkpoint-2") if from_checkpoint else tiny
    resumed = trained("DPO", tmp_path, model=model, resume_from_checkpoint=True, **options)
    assert torch.equal(weights(resumed.model), weights(unbroken.model))


def test_an_epoch_that_begins_afresh_still_has_its_reference(tmp_path):
    options = {"per_device_train_batch_size": 2, "max_steps": 4}
    trained("DPO", tmp_path, callbacks=[StopAt(2)], **options)
    shutil.rmtree(tmp_path / "cache")
    resumed = trained("DPO", tmp_path, resume_from_checkpoint=True, ignore_data_skip=True, **options)
    assert resumed.state.global_step == 4


def test_a_reference_that_was_loaded_again_is_freed(tiny, tmp_path, monkeypatch):
    trained("DPO", tmp_path, model=tiny, callbacks=[StopAt(2)], **RUN)
    shutil.rmtree(tmp_path / "cache")
    resumed, loaded, load = build("DPO", tmp_path, model=str(tmp_path / "checkpoint-2"), **RUN), [], loading.load_model

    def noting(*arguments, **options):
        model = load(*arguments, **options)
        loaded.append(weakref.ref(model))
        return model

    monkeypatch.setattr(loading, "load_model", noting)
    resumed.train(resume_from_checkpoint=True)
    gc.collect()
    assert [model() for model in loaded] == [None]


def test_the_hash_of_weights_sees_their_values_alone():
    model = tiny_model().bfloat16()
    first = identity.of_model(model)
    assert identity.of_model(model.float()) == first
    model.model.norm.weight.data[-1] += 2**-20
    assert identity.of_model(model) != first


def test_an_adapters_base_is_hashed_once(tmp_path, monkeypatch):
    hashed, hash_of = [], identity._hash_of_tensor
    monkeypatch.setattr(identity, "_hash_of_tensor", lambda tensor: hashed.append(tensor.numel()) or hash_of(tensor))
    trainer = trained("DPO", tmp_path, peft_config=LoraConfig(r=4))
    adapter = sum(weight.numel() for weight in trainer.model.parameters() if weight.requires_grad)
    # The adapter is hashed twice more, at the start and at the end, to see whether the run has changed it.
    assert sum(hashed) == len(weights(trainer.model)) + 2 * adapter
