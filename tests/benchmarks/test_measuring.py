"""What both races count. Passes and multiplies stand in for seconds."""

from dataclasses import replace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM

from benchmarks.ahead import Moment
from benchmarks.entry import Clock, ordered_rows, train
from benchmarks.profiles import sum_up
from benchmarks.results import Entry, Result
from benchmarks.workloads import say


@pytest.mark.parametrize(("is_ahead", "passes"), [(True, [-6, 2, 2, 2]), (False, [0, 0, 0, 0])])
def test_the_reference_is_charged_to_the_step_that_it_is_for(is_ahead, passes, race, tmp_path, monkeypatch):
    monkeypatch.setattr(Moment, "seconds_until", lambda *_: 1.0)
    race = replace(race, profiles=False)
    clock = Clock(race, Result(), save=lambda: None)
    train(race, Entry("trl", 4, {"precompute_ref_log_probs": is_ahead}), clock, str(tmp_path))
    assert [step.ahead for step in clock.result.steps] == pytest.approx(passes)


def test_the_needed_multiplies_are_those_of_a_plain_pass_that_shares_nothing(race):
    race = replace(race, method="SFT", rows=[{"text": " ".join(["w9"] * 499)}], rows_per_step=1)
    model = AutoModelForCausalLM.from_pretrained(race.model, dtype="float32")
    with FlopCounterMode(display=False) as counter:
        model(torch.tensor(race.sequences(0))).logits.sum().backward()
    assert race.flop(0, 0) == pytest.approx(counter.get_flop_counts()["Global"][torch.ops.aten.mm], rel=0.002)


def test_a_shared_prefix_counts_once_as_work_and_each_time_as_tokens(race):
    answers = {"chosen": [say("assistant", "w10")], "rejected": [say("assistant", "w11")]}
    rows = [{"prompt": [say("user", f"w7 w8 {word}")], **answers} for word in ("w20", "w21")]
    race = replace(race, rows=rows, rows_per_step=2)
    # 4 tokens open both prompts, each has 4 more, and each answer is a word and its end.
    body, head = race.weights
    assert race.tokens(0, 0) == 4 * 10
    assert race.flop(0, 0) == 2 * 4 * (body * (4 + 2 * 4 + 4 * 2) + head * 4 * 2)


def test_sorting_keeps_each_row_in_its_step(race):
    ordered = replace(race, rows=ordered_rows(race, Entry("trl", sorts=True)))
    for step in range(race.steps):
        lengths = [ordered.encoded[place].longest for place in race.places(step)]
        assert lengths == sorted(lengths)
        assert sorted(ordered.sequences(step)) == sorted(race.sequences(step))


def test_a_profile_counts_no_time_twice():
    spans = [("linear", 0, 10, 1), ("mm", 2, 6, 1), ("mm", 10, 4, 1), ("copy", 3, 1, 2)]
    profile = sum_up(
        [{"name": name, "ts": start, "dur": length, "tid": thread} for name, start, length, thread in spans]
    )
    assert profile.longest == [("linear", 10e-6, 1), ("mm", 4e-6, 1), ("copy", 1e-6, 1)]
    assert (profile.seconds, profile.calls) == (pytest.approx(15e-6), 3)
