from collections import Counter

import pytest
import torch
from datasets import Dataset

from tests.text import assistant, make_rows, user
from tests.tiny import tiny_model
from tests.training import KINDS, StopAt, build, logged, trained, weights
from trl_ext import InputError
from trl_ext.data import mix


def mixture(kind="text", stream=False, **options):
    small = Dataset.from_list(make_rows(kind, 5, seed=1))
    return mix({"large": make_rows(kind, 20), "small": small.to_iterable_dataset() if stream else small}, **options)


def steps(trainer, epochs=3):
    loader, result = trainer.get_train_dataloader(), []
    for epoch in range(epochs):
        loader.set_epoch(epoch)
        batches = iter(loader)
        while samples := trainer.get_batch_samples(batches, loader.accumulation, None)[0]:
            result.append([(example.source, example.row) for example in samples[-1]["examples"]])
    return result


def test_exact_shares_in_every_step_and_no_row_twice_before_all_once(tmp_path):
    order = steps(build("SFT", tmp_path, mixture(weights=[0.25, 0.75])))
    assert len(order) == 12 and all(Counter(source for source, _ in step) == {"large": 2, "small": 6} for step in order)
    small = [row for step in order for source, row in step if source == "small"]
    assert all(sorted(small[start : start + 5]) == [1, 2, 3, 4, 5] for start in range(0, 70, 5))


def test_a_share_below_one_row_a_step_is_met_over_time(tmp_path):
    order = steps(build("SFT", tmp_path, mixture(weights=[31, 1])), epochs=4)
    assert sum(source == "small" for step in order for source, _ in step) == 16 * 8 / 32


def test_random_draws_follow_the_weights_and_the_seed(tmp_path):
    def order(**options):
        return steps(build("SFT", tmp_path, mixture(weights=[1, 3], strategy="random"), **options), epochs=30)

    counts = [sum(source == "small" for source, _ in step) for step in order()]
    assert sum(counts) / (8 * len(counts)) == pytest.approx(0.75, abs=0.04) and len(set(counts)) > 2
    assert order() == order(per_device_train_batch_size=2, gradient_accumulation_steps=4) != order(seed=1)


def test_without_weights_each_row_comes_once(tmp_path):
    rows = [row for step in steps(build("SFT", tmp_path, mixture()), epochs=1) for row in step]
    assert len(rows) == len(set(rows)) == 25


@pytest.mark.parametrize("method", KINDS)
def test_each_sources_rows_and_loss_are_logged(method, tmp_path):
    options = {"max_steps": 1} | ({"ref_model": tiny_model("qwen3")} if method == "DPO" else {})
    parts = {"a": make_rows(KINDS[method], 6), "b": make_rows(KINDS[method], 2, seed=1)}
    trainer = trained(method, tmp_path, mix(parts, [3, 1]), **options)
    for name, rows in parts.items():
        assert logged(trainer, f"rows/{name}") == [len(rows)]
        assert logged(trainer, f"loss/{name}") == pytest.approx(
            logged(trained(method, tmp_path, rows, **options), "loss"), rel=1e-5
        )


@pytest.mark.parametrize(("strategy", "stream"), [("exact", False), ("random", False), ("random", True)])
def test_a_resumed_mixture_equals_an_unbroken_one(strategy, stream, tmp_path):
    def run(folder, **options):
        data = mixture("chat_pair", stream, weights=[2, 1], strategy=strategy)
        return trained("DPO", tmp_path / folder, data, max_steps=7, **options)

    unbroken = run("unbroken")
    run("broken", callbacks=[StopAt(5)])
    resumed = run("broken", resume_from_checkpoint=True)
    assert torch.equal(weights(resumed.model), weights(unbroken.model))
    assert logged(resumed, "rows/small") == logged(unbroken, "rows/small")


def test_held_out_prompts_are_in_no_source_of_the_training_data(tmp_path):
    plain = [{"prompt": f"Question {number % 20}", "completion": f" {number}"} for number in range(60)]
    chats = [
        {"messages": [user(f"question  {number}"), assistant("yes"), user("why"), assistant("sky")]}
        for number in range(20)
    ]
    trainer = build("SFT", tmp_path, mix({"plain": plain, "chats": chats}, [1, 1]), eval_split=0.2)
    train, test = (
        {(example.row - 1) % 20 for example in data} for data in (trainer.train_dataset, trainer.eval_dataset)
    )
    assert (len(trainer.train_dataset), len(trainer.eval_dataset)) == (64, 16) and train.isdisjoint(test)
    assert {"eval_loss", "eval_loss/plain", "eval_loss/chats"} <= trainer.evaluate().keys()


def test_what_cannot_be_mixed_or_split_is_refused(tmp_path):
    rows = make_rows("text")
    for make, words in [
        (lambda: mixture(weights=[1]), "one positive weight"),
        (lambda: mixture(weights=[1, 0]), "one positive weight"),
        (lambda: mixture(stream=True), "needs a weight"),
        (lambda: build("SFT", tmp_path, [rows[0]] * 5, eval_split=0.5), "different prompts"),
        (lambda: build("SFT", tmp_path, rows, eval_split=0.5, eval_dataset=rows), "either"),
        (lambda: build("SFT", tmp_path, [*rows, {"text": None}], eval_split=0.5), "row 9"),
    ]:
        with pytest.raises(InputError, match=words):
            make()
