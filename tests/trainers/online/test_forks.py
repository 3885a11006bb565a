"""Completions that branch off one another: each node is generated once, valued from its leaves, and trained once."""

import numpy as np
import pytest
import torch

from tests.calling import call_of, look_up, plain_logps, script
from tests.text import WITH_TOOLS, make_rows, tiny_tokenizer
from tests.tiny import tiny_model
from tests.training import assert_same_update, build, weights
from trl_ext import GRPOConfig, InputError
from trl_ext.generation.interface import Completion
from trl_ext.generation.local import LocalGenerator
from trl_ext.objectives.trees import node_advantages

SIZES = {"num_generations": 5, "per_device_train_batch_size": 5, "max_steps": 1}


def run(folder, **options):
    """The trainer after one step, and that step's group."""
    trainer, groups = build("GRPO", folder, make_rows("chat_prompt", 1), **SIZES | options), []
    begin = trainer.steps.begin_round
    trainer.steps.begin_round = lambda given: groups.extend(given) or begin(given)
    trainer.train()
    return trainer, groups[0]


def test_a_node_has_the_mean_of_its_leaves_less_that_of_the_node_before():
    rewards, forks = np.array([1.0, 0, 0, 5, np.nan]), [None, None, (0, 1), (0, 2), (1, 1)]
    places = [np.arange(3), np.arange(2), np.array([1]), np.array([2, 3]), np.array([1])]
    found = node_advantages(rewards, forks, places)
    assert [own.tolist() for own in found] == [[0.5, 1, -2], [-1.5, 0], [-2], [2, 2], [0]]


def test_the_update_is_that_of_each_node_once(tmp_path):
    def reward(completion_ids, **_):
        return [sum(tokens) / 999 for tokens in completion_ids]

    trainer, group = run(tmp_path, fork_at="tokens", scale_rewards="none", reward_funcs=reward)
    answers, model, terms = [episode.tokens for episode in group.episodes], tiny_model(), []
    assert [episode.fork is None for episode in group.episodes] == [True, True, False, False, False]
    first = group.episodes[2].fork
    assert first.place == 1 + group.episodes[first.root].logps[1:].argmin()
    # The tree is found again from the tokens alone.
    for prefix in {tuple(answer[: end + 1]) for answer in answers for end in range(len(answer))}:
        means = [
            np.mean([sum(answer) / 999 for answer in answers if tuple(answer[:end]) == prefix[:end]])
            for end in range(len(prefix) + 1)
        ]
        steps = [step for step in np.diff(means) if abs(step) > 1e-12]
        terms.append(-steps[-1] * plain_logps(model, group.episodes[0].prompt_tokens, prefix)[-1])
    assert len(terms) == sum(episode.num_sampled for episode in group.episodes) < sum(map(len, answers))
    torch.stack(terms).mean().backward()
    torch.optim.SGD(model.parameters(), 0.05).step()
    assert_same_update(weights(trainer.model), weights(model), tolerance=1e-3)


def test_a_fork_at_a_turn_keeps_the_earlier_turns_and_calls_no_tool_again(monkeypatch, tmp_path):
    script(monkeypatch, call_of("look_up", thing="sky"), "blue")
    options = {"tools": [look_up], "tokenizer": tiny_tokenizer(WITH_TOOLS), "max_completion_length": 200}
    _, group = run(tmp_path, fork_at="turns", model=tiny_model(max_position_embeddings=1024), **options)
    root, *_, fork = group.episodes
    assert (fork.messages, fork.tokens) == (root.messages, root.tokens) and len(root.messages) == 3
    assert (root.tool_calls, fork.tool_calls, fork.num_sampled) == (1, 0, len(tiny_tokenizer().encode("blue")) + 1)


def test_a_stop_string_ends_a_fork_that_begins_inside_it(monkeypatch, tmp_path):
    tokenizer = tiny_tokenizer()
    stop, more = (tokenizer.encode(text) for text in ("the sky", " is blue"))

    def generate(self, prompts, sampling):
        root = Completion(stop, [-1.0] * (len(stop) - 1) + [-2.0], "stop")
        is_fork = [list(prompt.tokens[1 - len(stop) :]) == stop[:-1] for prompt in prompts]
        return [Completion(stop[-1:] + more, [-1.0] * (1 + len(more)), "length") if it else root for it in is_fork]

    monkeypatch.setattr(LocalGenerator, "generate", generate)
    _, group = run(tmp_path, fork_at="tokens", stop_strings=["the sky"], max_completion_length=20)
    fork = group.episodes[2]
    assert (fork.tokens, fork.num_sampled, fork.stop_reason) == (stop, 1, "stop")


def test_what_cannot_be_forked_is_refused(tmp_path):
    with pytest.raises(InputError, match="`advantage_estimator` must be grpo"):
        GRPOConfig(fork_at="tokens", advantage_estimator="rloo")
    with pytest.raises(InputError, match="cannot begin amid a turn"):
        GRPOConfig(fork_at="tokens", use_vllm=True, vllm_structured_outputs_regex="a+")
    with pytest.raises(InputError, match="cannot copy the state"):
        build("GRPO", tmp_path, fork_at="tokens", agent=lambda row, url, key: 1)
