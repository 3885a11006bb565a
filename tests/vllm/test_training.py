"""Trainers that generate through a real vLLM."""

import re
import threading
from statistics import fmean

import pytest
from peft import LoraConfig
from transformers import TrainerCallback

from tests.calling import ask, client_for
from tests.server.serving import wait_for
from tests.text import tiny_tokenizer, user
from tests.training import StopAt, build, logged, trained
from tests.vllm.comparing import GAP, GREEDY, plain_greedy, through
from tests.vllm.servers import real_server, run_beside_vllm, save_servable, servable
from trl_ext import Learner, LearnerConfig
from trl_ext.generation.interface import GenerationError, Prompt
from trl_ext.generation.vllm.client import Client
from trl_ext.generation.vllm.sampling import parameters
from trl_ext.runs.export import export

pytestmark = pytest.mark.vllm


@pytest.mark.parametrize("adapter", [None, LoraConfig(target_modules="all-linear")], ids=["full", "lora"])
def test_grpo_learns_from_samples_of_its_newest_weights(adapter, server, tmp_path):
    trainer = trained("GRPO", tmp_path, **through(server, peft_config=adapter))
    rewards = logged(trainer, "reward")
    assert fmean(rewards[-3:]) > fmean(rewards[:2]) + 0.15
    assert max(logged(trainer, GAP)) < 0.01


def test_structured_outputs_and_generation_kwargs_reach_the_server(server, tmp_path):
    def sampled(**options):
        seen = []

        def reward(completions, completion_ids, **_):
            seen.extend(zip((it[0]["content"] for it in completions), completion_ids, strict=True))
            return list(range(len(completions)))

        trained(
            "GRPO", tmp_path, **through(server, reward_funcs=reward, max_steps=1, max_completion_length=5, **options)
        )
        return seen

    texts = {text for text, _ in sampled(vllm_structured_outputs_regex="[0-9]{2}")}
    assert len(texts) > 1 and all(re.fullmatch("[0-9]{2}", text) for text in texts)
    assert {text for text, _ in sampled(generation_kwargs={"structured_outputs": {"choice": ["a", "b"]}})} == {"a", "b"}
    kwargs = {"sequence_bias": [[[2], 90.0], [[40], 50.0], [[41], 70.0]], "suppress_tokens": [41], "min_new_tokens": 2}
    found = sampled(generation_kwargs=kwargs, vllm_importance_sampling_correction=False)
    assert {tuple(tokens) for _, tokens in found} == {(40, 40, 2)}


def test_a_learner_samples_from_its_newest_weights(server, tmp_path):
    config = LearnerConfig(
        str(tmp_path),
        learning_rate=0.01,
        use_vllm=True,
        vllm_mode="server",
        vllm_server_base_url=server.url,
        max_completion_length=6,
    )
    with Learner(servable(), config, tiny_tokenizer()) as learner:
        for _ in range(3):
            (rollouts,) = learner.sample([[5, 6, 7]], n=4)
            drawn = [logp for rollout in rollouts for logp in rollout.logps]
            assert drawn == pytest.approx(learner.score(rollouts).logps.tolist(), abs=0.01)
            learner.forward_backward(rollouts, lambda batch: batch.scores.logps.mean())
            learner.step()


def test_overlapped_samples_are_one_round_stale(server, tmp_path):
    class FreezeAfterTwoSteps(TrainerCallback):
        def on_step_begin(self, args, state, control, optimizer, **_):
            for group in optimizer.param_groups if state.global_step >= 2 else ():
                group["lr"] = 0.0

    options = through(server, vllm_overlap=True, max_steps=4, callbacks=[FreezeAfterTwoSteps()])
    assert [gap > 0.01 for gap in logged(trained("GRPO", tmp_path, **options), GAP)] == [False, True, True, False]


def test_an_agent_learns_asynchronously_through_the_server(server, tmp_path):
    def agent(row, url, key):
        reply = ask(client_for(url, key), user("why"), max_tokens=1).choices[0].message
        ask(client_for(url, key), user("why"), reply, user("yes"), max_tokens=1)
        return reply.content.isascii()

    trainer = trained("AsyncGRPO", tmp_path, **through(server, agent=agent, max_staleness=2))
    rewards = logged(trainer, "reward")
    assert fmean(rewards[-3:]) > fmean(rewards[:2]) + 0.15 and set(logged(trainer, "agent/frac_failed")) == {0}
    assert 0 < max(logged(trainer, "sample/staleness_max")) <= 2


def test_a_stop_gives_up_the_rounds_that_a_rollout_func_has_not_begun(server, tmp_path):
    calls, rounds, before = [], [], set(threading.enumerate())

    def rollout(prompts, trainer):
        calls.append(prompts)
        if len(calls) == 2:  # it lasts until the run has given up, and waits for this call to end
            wait_for(lambda: trainer.learner.sampler.queue._is_paused)
            rounds.extend(it for it in set(threading.enumerate()) - before if it.name.endswith("(run)"))
        size = len(prompts)
        return {
            "prompt_ids": [[5]] * size,
            "completion_ids": [[7 + n] for n in range(size)],
            "logprobs": [[-5.0]] * size,
        }

    trained("AsyncGRPO", tmp_path, **through(server, rollout_func=rollout, max_staleness=6, callbacks=[StopAt(1)]))
    for thread in rounds:
        thread.join(60)
    assert len(rounds) > 1 and len(calls) == 2


def test_a_killed_server_leaves_a_checkpoint_to_go_on_from(server, checkpoint, tmp_path):
    class Kill(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 2:
                doomed.kill()

    with real_server(checkpoint, "--dtype=float32") as doomed:
        trainer = build("GRPO", tmp_path, **through(doomed, max_steps=3, vllm_max_retries=1, callbacks=[Kill()]))
        with pytest.raises(GenerationError, match=r"2 time\(s\).*Step 2 is saved"):
            trainer.train()
    resumed = trained("GRPO", tmp_path, **through(server, max_steps=3, resume_from_checkpoint=True))
    assert len(logged(resumed, GAP)) == 3 and max(logged(resumed, GAP)) < 0.01


@pytest.mark.parametrize("kind", ["full", "lora", "untied lora", "stream"])
def test_colocated_outputs_follow_the_weights(kind, tmp_path):
    run_beside_vllm("colocated", kind, tmp_path / "run")


@pytest.mark.parametrize("sharding", ["fsdp", "zero"])
def test_two_colocated_engines_get_sharded_weights_and_share_a_failure(sharding, checkpoint, tmp_path):
    assert run_beside_vllm("sharded", sharding, checkpoint, tmp_path, in_two_processes=True).count("passed") == 2


def test_an_export_is_served_as_it_was_trained(tmp_path):
    options = {
        "optim": "adamw_torch",
        "learning_rate": 0.01,
        "peft_config": LoraConfig(target_modules=["q_proj", "lm_head"]),
    }
    trainer = trained("SFT", tmp_path / "run", model=str(save_servable(tmp_path / "base")), **options)
    trainer.save_model()
    prompt = Prompt((5, 6, 7), 0, 8)
    with real_server(export(tmp_path / "run", tmp_path / "out").output, "--dtype=float32") as server:
        request = parameters(prompt, GREEDY, "raw_logprobs") | {"prompt": prompt.tokens, "return_token_ids": True}
        (choice,) = Client(server.url, 60, 0).call("/v1/completions", request)["choices"]
    assert choice["token_ids"] == plain_greedy(trainer.model.eval(), prompt)
