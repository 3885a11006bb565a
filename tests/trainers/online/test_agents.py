"""An agent that calls the policy through OpenAI's client is trained on the very tokens of its calls."""

import asyncio
import json
import time

import numpy as np
import openai
import pytest
import torch
from datasets import Dataset

from tests.calling import ask, call_of, client_for, look_up, plain_logps, script, short_agent, two_calls
from tests.commands import read_jsonl
from tests.text import WITH_TOOLS, tiny_tokenizer, user
from tests.tiny import tiny_model
from tests.training import ONLINE, StopAt, assert_same_update, build, logged, trained, weights
from trl_ext import InputError, RewardError
from trl_ext.generation.agents import runner
from trl_ext.generation.local import LocalGenerator
from trl_ext.trainers.learner.sampler import RolloutRequest

ROWS = [
    {"question": f"what colour is the {thing}", "level": n} for n, thing in enumerate(("sky", "sea", "grass", "it"))
]
SIZES = {"num_generations": 2, "per_device_train_batch_size": 4, "max_completion_length": 40}


async def busy_agent(row, url, key):
    """It asks, retries, runs two helpers side by side, and goes on from a summary."""
    client, question = client_for(url, key), user(row["question"])
    ask(client, question)
    first = ask(client, question).choices[0].message
    helpers = await asyncio.gather(*(asyncio.to_thread(ask, client, user(word)) for word in ("why", "yes")))
    ask(client, question, first, user("and why"))
    last = ask(client, user(f"it is {helpers[0].choices[0].message.content}"))
    return sum((first.content + last.choices[0].message.content).encode()) % 7


@pytest.fixture
def calls(monkeypatch):
    """Gains each batch that is generated, as pairs of a prompt and its completion."""
    batches, generate = [], LocalGenerator.generate

    def recording(self, prompts, sampling):
        batches.append(list(zip(prompts, completions := generate(self, prompts, sampling), strict=True)))
        return completions

    monkeypatch.setattr(LocalGenerator, "generate", recording)
    return batches


def groups_of(trainer, rows=2):
    scorer = trainer.steps.scorer
    try:
        return scorer.roll_out(RolloutRequest(trainer.training_data.train[:rows], 2, 0, scorer.sampler.sampling))
    finally:
        scorer.sampler.close()


@pytest.mark.parametrize("budget", [None, 30])
def test_each_sampled_token_is_trained_once_in_its_own_context(budget, calls, tmp_path, monkeypatch):
    episodes, fold = [], runner.fold_into
    monkeypatch.setattr(runner, "fold_into", lambda *given: episodes.append(given) or fold(*given))
    options = {"loss_type": "grpo", "scale_rewards": "none", "max_tokens_per_pack": budget, "max_steps": 1}
    trainer = trained("GRPO", tmp_path, ROWS, agent=busy_agent, **SIZES, **options)

    generated = sorted((prompt.tokens, completion.tokens) for batch in calls for prompt, completion in batch)
    assert sorted((it.prompt, it.completion.tokens) for _, own in episodes for it in own) == generated
    assert len(generated) == 4 * 6 and len(calls) < len(generated) / 2
    model, loss = tiny_model(), 0
    for episode, own in episodes:
        group = [other.environment_reward for other, _ in episodes if other.fields is episode.fields]
        logps = torch.cat([plain_logps(model, call.prompt, call.completion.tokens) for call in own])
        loss -= (episode.environment_reward - np.mean(group)) * logps.mean() / 4
    loss.backward()
    torch.optim.SGD(model.parameters(), 0.05).step()
    assert_same_update(weights(trainer.model), weights(model), tolerance=1e-3)
    assert logged(trainer, "agent/model_calls") == [6]


def test_the_generators_log_probabilities_stand_beside_their_tokens(tmp_path):
    for group in groups_of(build("GRPO", tmp_path, ROWS, agent=busy_agent, **SIZES)):
        for episode in group.episodes:
            ids = [torch.tensor(branch.tokens).long() for branch in episode.sequences]
            wanted = [
                plain_logps(tiny_model(), row[:1], row[1:])[branch.scored[1:]]
                for row, branch in zip(ids, episode.sequences, strict=True)
            ]
            assert episode.logps.tolist() == pytest.approx(torch.cat(wanted).tolist(), abs=1e-4)


@pytest.mark.parametrize("method", ["PPO", "ReMax", "GSPO", "OnlineDPO", "OnlineRFT", "OnlineKD", "AsyncGRPO"])
def test_every_kind_of_online_method_trains_an_agent(method, tmp_path):
    assert method in ONLINE
    trainer = trained(method, tmp_path, ROWS, agent=two_calls, max_steps=1, **SIZES)
    assert logged(trainer, "agent/branches") == [2] and logged(trainer, "grad_norm")[0] > 0


def test_a_run_resumes_in_the_middle_of_a_round(tmp_path):
    options = SIZES | {"agent": two_calls, "loss_type": "gspo", "num_iterations": 2, "max_steps": 3}
    trained("GRPO", tmp_path / "parts", ROWS, callbacks=[StopAt(1)], **options)
    resumed = trained("GRPO", tmp_path / "parts", ROWS, resume_from_checkpoint="auto", **options)
    assert_same_update(weights(resumed.model), weights(trained("GRPO", tmp_path / "whole", ROWS, **options).model))


@pytest.mark.parametrize("penalty", [None, -1.0])
def test_an_agent_that_raises_or_hangs_costs_its_own_episode(penalty, caplog, tmp_path):
    async def fragile(row, url, key):
        if row["level"] == 3:
            raise KeyError("before any call")
        reward = short_agent(row, url, key)
        if row["level"] == 1:
            time.sleep(5)  # it blocks its loop
        return reward / (row["level"] != 2)

    options = {"agent_timeout": 1.0, "agent_failure_reward": penalty, "log_completions": True, "max_steps": 1}
    trainer = trained("GRPO", tmp_path, ROWS, agent=fragile, **SIZES | {"per_device_train_batch_size": 8}, **options)
    assert logged(trainer, "agent/frac_failed") == [0.75]
    samples = [json.loads(line) for line in (tmp_path / "completions.jsonl").read_bytes().splitlines()]
    outcomes = {(it["row"], it["extra"]["failure"].split(":")[0], it["reward"]) for it in samples if "extra" in it}
    assert outcomes == {(2, "TimeoutError", penalty), (3, "ZeroDivisionError", penalty)} and len(samples) == 6
    assert caplog.text.count("An agent failed") == 3 and 'raise KeyError("before any call")' in caplog.text


@pytest.mark.parametrize("has_called", [False, True])
def test_an_evaluation_in_which_all_fail_is_saved_and_is_not_the_best(has_called, tmp_path):
    def failing_at_first(row, url, key):
        is_doomed = row["level"] == 3 and trainer.state.global_step == 1
        return (short_agent(row, url, key) if has_called or not is_doomed else 1) / (not is_doomed)

    options = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "best", "metric_for_best_model": "reward"}
    options |= {"eval_dataset": Dataset.from_list(ROWS[3:]), "agent": failing_at_first, "max_steps": 2}
    (trainer := build("GRPO", tmp_path, ROWS[:3], **SIZES, **options)).train()
    first, second = logged(trainer, "eval_reward")
    assert np.isnan(first) and (trainer.state.best_metric, trainer.state.best_global_step) == (second, 2)
    saved = [(it["step"], it["reward"] is None) for it in read_jsonl(tmp_path / "eval_completions.jsonl")]
    assert saved == [(1, True)] * 2 * has_called + [(2, False)] * 2


def test_other_rewards_get_what_the_agent_asked_as_the_prompt(tmp_path):
    seen = []

    def reward(prompts, **_):
        seen.extend(prompts)
        return [0] * len(prompts)

    groups_of(build("GRPO", tmp_path, ROWS, agent=short_agent, reward_funcs=reward, **SIZES), 1)
    assert seen == [[user(ROWS[0]["question"])]] * 2


def test_an_agent_that_never_calls_stops_the_run(tmp_path):
    with pytest.raises(RewardError, match="no agent has called the model"):
        trained("GRPO", tmp_path, ROWS, agent=lambda row, url, key: 1.0, max_steps=9, **SIZES)
    with pytest.raises(InputError, match="must return a finite number"):
        trained("GRPO", tmp_path, ROWS, agent=lambda *given: str(short_agent(*given)), **SIZES)


def test_the_endpoint_streams_stops_and_gives_the_usual_errors(monkeypatch, tmp_path):
    script(monkeypatch, "the sky is blue. and why")
    seen = {}

    def probing(row, url, key):
        client = client_for(url, key)
        chunks = list(ask(client, user("why"), stream=True, stream_options={"include_usage": True}, stop=[". "]))
        seen["text"] = "".join(chunk.choices[0].delta.content or "" for chunk in chunks[:-1])
        seen["end"] = chunks[-2].choices[0].finish_reason, chunks[-1].usage.completion_tokens > 0
        seen["choices"] = len(ask(client, user("why"), n=2).choices), [model.id for model in client.models.list()]
        for name, attempt in {
            "key": lambda: ask(client_for(url, "another"), user("why")),
            "route": lambda: client.responses.create(model="any", input="why"),
            "role": lambda: ask(client, {"role": "nobody", "content": "why"}),
            "long": lambda: ask(client, user("why " * 999)),
        }.items():
            with pytest.raises(openai.APIStatusError) as raised:
                attempt()
            seen[name] = raised.value.status_code, raised.value.code
        return 1

    (group,) = groups_of(build("GRPO", tmp_path, ROWS, agent=probing, **SIZES | {"max_completion_length": 99}), 1)
    assert [episode.failure for episode in group.episodes] == [None, None]
    assert seen == {
        "text": "the sky is blue",
        "end": ("stop", True),
        "choices": (2, ["policy"]),
        "key": (401, "invalid_api_key"),
        "route": (404, None),
        "role": (400, None),
        "long": (400, "context_length_exceeded"),
    }


async def with_openai_agents(row, url, key, streams=False):
    import agents

    model = agents.OpenAIChatCompletionsModel("policy", openai.AsyncOpenAI(base_url=url, api_key=key))
    agent = agents.Agent("finder", model=model, tools=[agents.function_tool(look_up)])
    config = agents.RunConfig(tracing_disabled=True)
    if not streams:
        return (await agents.Runner.run(agent, row["question"], run_config=config)).final_output == "blue"
    result = agents.Runner.run_streamed(agent, row["question"], run_config=config)
    return [event async for event in result.stream_events()] and result.final_output == "blue"


def with_smolagents(row, url, key):
    import smolagents

    model = smolagents.OpenAIServerModel("policy", api_base=url, api_key=key)
    agent = smolagents.ToolCallingAgent([smolagents.tool(look_up)], model, max_steps=3, verbosity_level=-1)
    return agent.run(row["question"]) == "blue"


@pytest.mark.parametrize(
    ("agent", "last"),
    [
        (with_openai_agents, "blue"),
        (lambda *given: with_openai_agents(*given, streams=True), "blue"),
        (with_smolagents, call_of("final_answer", answer="blue")),
    ],
)
def test_real_frameworks_call_their_tools(agent, last, monkeypatch, tmp_path):
    script(monkeypatch, call_of("look_up", thing="sky"), last)
    model, tokenizer = tiny_model(max_position_embeddings=16384), tiny_tokenizer(WITH_TOOLS)
    options = SIZES | {"max_completion_length": 400, "max_length": None}
    (group,) = groups_of(build("GRPO", tmp_path, ROWS, model, tokenizer=tokenizer, agent=agent, **options), 1)
    for episode in group.episodes:
        assert (episode.failure, episode.model_calls, episode.environment_reward) == (None, 2, 1)
        assert "the sky is blue" in episode.messages[1]["content"]


def test_a_template_without_tools_stops_the_run(tmp_path):
    def with_a_tool(row, url, key):
        short_agent(row, url, key)  # as an agent that plans first
        ask(client_for(url, key), user("why"), tools=[{"type": "function", "function": {"name": "look_up"}}])

    with pytest.raises(InputError, match="--chat_template_path"):
        trained("GRPO", tmp_path, ROWS, agent=with_a_tool, **SIZES)
