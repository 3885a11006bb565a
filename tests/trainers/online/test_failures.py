"""An online run that fails loses nothing, and one that learns nothing says so."""

import json

import pytest
import torch

from tests.text import make_rows, user
from tests.training import StopAt, build, logged, low_tokens, trained, weights
from trl_ext import InputError, RewardError

ROWS = [row | {"number": number} for number, row in enumerate(make_rows("chat_prompt", 6))]
RUN = {"max_steps": 4, "max_completion_length": 3, "optim": "adamw_torch", "learning_rate": 1e-3, "logging_steps": 4}


def failing(function, at_call):
    calls = []

    def flaky(*arguments, **keywords):
        calls.append(None)
        if len(calls) == at_call:
            raise ConnectionError("It is down.")
        return function(*arguments, **keywords)

    return flaky


def assert_resumes_exactly(make, folder):
    whole, resumed = make("whole"), make("broken")
    whole.train()
    resumed.train(True)
    assert torch.equal(weights(resumed.model), weights(whole.model))
    assert [logged(resumed, key) for key in ("reward", "num_tokens")] == [
        logged(whole, key) for key in ("reward", "num_tokens")
    ]
    assert len({(folder / name / "completions.jsonl").read_bytes() for name in ("whole", "broken")}) == 1


@pytest.mark.parametrize(
    ("stem", "options", "at_call"),
    [
        ("DAPO", {"shuffle_dataset": False}, 4),  # on the second batch of prompts for a round
        ("ReMax", {}, 4),  # on the greedy completions
        (
            "GRPO",
            {
                "eval_dataset": [ROWS[0] | {"prompt": [user("held out")]}],
                "eval_strategy": "steps",
                "eval_steps": 1,
                "num_iterations": 2,
            },
            2,
        ),
    ],
)
def test_a_reward_that_raises_in_mid_round_leaves_a_checkpoint(stem, options, at_call, tmp_path):
    def on_odd_rows(completion_ids, number, **_):
        return [reward * (row % 2) for reward, row in zip(low_tokens(completion_ids), number, strict=True)]

    def make(folder, at_call=None):
        return build(stem, tmp_path / folder, ROWS, reward_funcs=failing(on_odd_rows, at_call), **RUN | options)

    with pytest.raises(RewardError, match=r"`flaky` failed: ConnectionError: It is down.*Step 1 is saved"):
        make("broken", at_call).train()
    assert_resumes_exactly(make, tmp_path)


@pytest.mark.parametrize("at_call", [2, 3])
def test_an_update_that_fails_is_taken_anew(at_call, tmp_path):
    def make(folder):
        return build("PPO", tmp_path / folder, ROWS, num_iterations=2, kl_target=1.0, kl_horizon=10, **RUN)

    broken = make("broken")
    broken.backward = failing(broken.backward, at_call)
    with pytest.raises(ConnectionError, match="It is down"):
        broken.train()
    assert_resumes_exactly(make, tmp_path)


def test_a_score_that_is_no_number_is_wrong_input_and_loses_nothing(tmp_path):
    def make(folder, at_step=None):
        def reward(completion_ids, trainer_state, **_):
            return ["high"] * 8 if trainer_state.global_step == at_step else low_tokens(completion_ids)

        return build("GRPO", tmp_path / folder, ROWS, reward_funcs=reward, **RUN)

    with pytest.raises(InputError, match="returned 'high'"):
        make("broken", at_step=2).train()
    assert_resumes_exactly(make, tmp_path)


def nothing(completions, **_):
    return [None] * len(completions)


def by_prompt(number, **_):
    return number


@pytest.mark.parametrize(
    ("stem", "options", "words"),
    [
        ("GRPO", {"reward_funcs": nothing}, "Every reward was None, for all 16 completions"),
        ("GRPO", {"reward_funcs": by_prompt}, "No prompt's completions ever differed in reward"),
        ("GRPO", {"reward_funcs": [low_tokens, nothing]}, "The reward `nothing` was always None"),
        ("GRPO", {"reward_funcs": lambda **_: [0, 1, None, None] * 2}, "8 of the 16 completions got no reward"),
        ("OnlineRFT", {"reward_threshold": 2.0}, "The run learnt nothing"),
        ("ReinforcePP", {"reward_funcs": by_prompt}, None),
    ],
)
def test_rewards_that_taught_nothing_are_on_record_across_a_restart(stem, options, words, tmp_path):
    for more in ({"callbacks": [StopAt(1)]}, {"resume_from_checkpoint": True}):
        trained(stem, tmp_path, ROWS, max_steps=2, max_completion_length=2, **options | more)
    warnings = json.loads((tmp_path / "run.json").read_bytes()).get("warnings", [])
    assert sum(words in warning for warning in warnings) == 1 if words else not warnings
