"""Episodes run on across steps. Gates that open at a step stand in for slow tools, so that nothing here is timed."""

import threading

import pytest
import torch
import trl.trainer.async_grpo_config
from datasets import Dataset
from transformers import TrainerCallback

from tests.text import user
from tests.training import SETTINGS, StopAt, build, logged, trained
from trl_ext import AsyncGRPOConfig, GRPOConfig, InputError, RewardError
from trl_ext.objectives import corrections

ROWS = [{"prompt": [user(f"why {n}")], "number": n} for n in range(11)]
SIZES = {"num_generations": 2, "per_device_train_batch_size": 4, "shuffle_dataset": False}


def of_tokens(completion_ids, **_):
    return [sum(tokens) / 999 for tokens in completion_ids]


class Rounds(TrainerCallback):
    """Notes each round's rows, and holds row 0's environment back until `opens_at` steps have been taken."""

    def __init__(self, opens_at=0):
        self.rows, self.starts, self._opens_at, self._gate = [], 0, opens_at, threading.Event()
        if not opens_at:
            self._gate.set()

    def on_step_end(self, args, state, control, **_):
        if state.global_step >= self._opens_at:
            self._gate.set()

    def options(self):
        rounds = self

        class Slow:
            def reset(self, number, **_):
                if number == 0:
                    rounds.starts += 1
                    rounds._gate.wait()

        def reward(number, completion_ids, **_):
            rounds.rows.append(number[::2])
            return of_tokens(completion_ids)

        return SIZES | {"reward_funcs": reward, "environment_factory": Slow, "callbacks": [self]}

    @property
    def trained(self):
        return sorted(row for own in self.rows for row in own)


def test_a_slow_episode_holds_up_no_step_and_is_trained_once(tmp_path):
    rounds = Rounds(opens_at=3)
    trainer = trained("AsyncGRPO", tmp_path, ROWS, **rounds.options())
    assert all(0 not in own for own in rounds.rows[:3]) and rounds.trained == list(range(11))
    assert 0 < max(logged(trainer, "sample/staleness_max")) <= 4


def test_a_group_that_is_too_stale_begins_anew_and_is_then_waited_for(tmp_path):
    rounds = Rounds(opens_at=3)
    trainer = trained("GRPO", tmp_path, ROWS, asynchronous=True, max_staleness=1, **rounds.options())
    assert rounds.trained == list(range(11)) and rounds.starts == 4 and 0 in rounds.rows[3]
    assert max(logged(trainer, "sample/staleness_max")) == 1 and sum(logged(trainer, "sample/restarts")) > 0


@pytest.mark.parametrize("is_stream", [False, True])
def test_a_resumed_run_neither_skips_nor_repeats_a_prompt(is_stream, tmp_path):
    rows = Dataset.from_list(ROWS).to_iterable_dataset() if is_stream else ROWS
    before, after = Rounds(opens_at=9), Rounds()
    options = before.options() | {"max_steps": 6}
    trained("AsyncGRPO", tmp_path, rows, **options | {"callbacks": [before, StopAt(3)]})
    before._gate.set()
    trained("AsyncGRPO", tmp_path, rows, resume_from_checkpoint="auto", max_steps=6, **after.options())
    assert 0 in after.trained and sorted(before.trained + after.trained) == list(range(11))


def test_stale_tokens_are_weighted_by_their_ratio(monkeypatch, tmp_path):
    seen, weigh = [], corrections.rollout_weights

    def watching(samples, *arguments):
        found = weigh(samples, *arguments)
        seen.append((found[samples.mask], (samples.logps.detach() - samples.rollout_logps)[samples.mask].exp()))
        return found

    monkeypatch.setattr(corrections, "rollout_weights", watching)
    trainer = trained("AsyncGRPO", tmp_path, ROWS, reward_funcs=of_tokens, learning_rate=0.5, **SIZES)
    gaps = logged(trainer, "sampling/sampling_logp_difference/mean")
    assert gaps[0] < 1e-4 and max(gaps) > 0.01
    for found, ratios in seen:
        torch.testing.assert_close(found, ratios * ((ratios >= 0.5) & (ratios <= 5)))


def test_an_error_saves_and_loses_no_prompt(tmp_path):
    before, after = Rounds(), Rounds()
    options = before.options()
    sound = options["reward_funcs"]

    def reward(trainer_state, **given):
        return sound(**given) if trainer_state.global_step < 2 else 1 / 0

    with pytest.raises(RewardError, match="Step 2 is saved"):
        trained("AsyncGRPO", tmp_path, ROWS, **options | {"reward_funcs": reward})
    trained("AsyncGRPO", tmp_path, ROWS, resume_from_checkpoint="auto", **after.options())
    assert sorted(before.trained + after.trained) == list(range(11))


def test_no_room_to_run_ahead_is_said(caplog, tmp_path):
    build("AsyncGRPO", tmp_path, ROWS, max_concurrent_rollouts=7, **SIZES)
    assert "Raise `max_concurrent_rollouts` to at least 8" in caplog.text


def test_trls_config_is_taken():
    with pytest.raises(InputError, match="`token_budget` must be left out"):
        AsyncGRPOConfig(token_budget=99, max_tokens_per_pack=50)
    theirs = trl.trainer.async_grpo_config.AsyncGRPOConfig(max_staleness=2, token_budget=99, **SETTINGS)
    ours = AsyncGRPOConfig.adopt(theirs)
    assert (ours.max_staleness, ours.max_tokens_per_pack, ours.vllm_mode, ours.ignore_data_skip) == (2, 99, "server", 0)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"max_staleness": 2}, "`max_staleness` does not apply"),
        ({"asynchronous": True, "vllm_importance_sampling_correction": False}, "`asynchronous` must be off"),
        ({"asynchronous": True, "num_iterations": 5}, "at least a round's 5 steps"),
    ],
)
def test_settings_that_cannot_work_are_refused(options, words):
    with pytest.raises(InputError, match=words):
        GRPOConfig(**options)
