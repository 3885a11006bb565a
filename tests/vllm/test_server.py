"""A real server with a tiny model. The tests share it, so each also meets what the one before left there."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from tests.text import tiny_tokenizer
from tests.vllm.comparing import (
    GREEDY,
    PROMPTS,
    assert_follows_updates,
    assert_logps_agree,
    connect,
    update,
    with_lora,
)
from tests.vllm.servers import run_beside_vllm, servable
from trl_ext.errors import InputError
from trl_ext.generation.interface import GenerationError, Prompt, Sampling
from trl_ext.generation.vllm import export
from trl_ext.models.trainable import keep_quantised_layers_differentiable

pytestmark = pytest.mark.vllm


def test_outputs_follow_the_weights(server, tmp_path):
    model = servable()
    model.critic = torch.nn.Linear(64, 1)  # vLLM fails on a name that it does not know
    assert_follows_updates(connect(server.url, tmp_path, model), model)


@pytest.mark.parametrize(
    "options", [{}, {"init_lora_weights": "pissa", "use_rslora": True, "rank_pattern": {"o_proj": 8}}], ids=str
)
def test_outputs_follow_the_adapter_on_a_server_that_a_crashed_run_left(server, tmp_path, options):
    for crashed in (with_lora(servable()), servable()):
        update(crashed, 9)
        with connect(server.url, tmp_path, crashed).serving(crashed, 0):
            pass
    model = with_lora(servable(), **options)
    assert_follows_updates(connect(server.url, tmp_path, model), model)


def test_under_qlora_the_server_gets_the_rounded_base(server, checkpoint, tmp_path):
    quantised = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_use_double_quant=True)
    model = with_lora(AutoModelForCausalLM.from_pretrained(checkpoint, quantization_config=quantised, device_map="cpu"))
    keep_quantised_layers_differentiable(model)
    assert_follows_updates(connect(server.url, tmp_path, model), model)


def test_logps_agree_at_another_temperature(server, tmp_path):
    model, sampling = servable(), Sampling(temperature=0.6)
    assert_logps_agree(connect(server.url, tmp_path, model, sampling), model, sampling)


def test_logps_after_top_p_are_refused_or_left_out(server, tmp_path):
    model, sampling = servable(), Sampling(top_p=0.8)
    with pytest.raises(InputError, match="--logprobs-mode raw_logprobs"):
        connect(server.url, tmp_path, model, sampling)
    generator = connect(server.url, tmp_path, model, sampling, needs_logps=False)
    with generator.serving(model, 0):
        assert [(len(one.tokens), one.logps) for one in generator.generate(PROMPTS, sampling)] == [(8, [])] * 2


def test_seeds_decide_the_samples_and_the_checkpoints_top_k_does_not(server, tmp_path):
    generator = connect(server.url, tmp_path, model := servable())
    prompts = [Prompt((5, 6, 7), 2**63 - 1 - seed, 8) for seed in range(8)]
    with generator.serving(model, 0):
        first = [one.tokens for one in generator.generate(prompts, Sampling())]
    with ThreadPoolExecutor() as pool:  # as with `vllm_overlap`
        second = [one.tokens for one in pool.submit(generator.generate, prompts, Sampling()).result()]
    assert first == second
    assert len(set(map(tuple, first))) == 8


def test_only_listed_tokens_and_strings_stop_it(server, tmp_path):
    tokenizer, model = tiny_tokenizer(), servable(initializer_range=0.01)  # all tokens are about as likely
    generator = connect(server.url, tmp_path, model)
    prompts = [Prompt((5, 6, 7), seed, 64) for seed in range(32)]
    with generator.serving(model, 0):
        free = generator.generate(prompts, Sampling(temperature=2))
        assert {(len(one.tokens), one.stop_reason) for one in free} == {(64, "length")}
        assert any(tokenizer.eos_token_id in one.tokens for one in free)
        for sampling in (Sampling(2, stop_tokens=(3, 2)), Sampling(2, stop_strings=("<|stop|>", "<|im_end|>"))):
            for whole, cut in zip(free, generator.generate(prompts, sampling), strict=True):
                end = next((index + 1 for index, token in enumerate(whole.tokens) if token in (2, 3)), None)
                assert (cut.tokens, cut.stop_reason) == (whole.tokens[:end], "stop" if end else "length")
                assert len(cut.logps) == len(cut.tokens)


def test_another_model_or_tokenizer_is_refused(server, tmp_path):
    with pytest.raises(InputError, match="another model: `num_hidden_layers` is 2"):
        connect(server.url, tmp_path, servable(num_hidden_layers=3))
    with pytest.raises(InputError, match="another model: `rope_parameters`"):
        connect(server.url, tmp_path, servable(rope_parameters={"rope_type": "default", "rope_theta": 5.0}))
    with pytest.raises(InputError, match="On a CPU.*mixture of experts"):
        connect(server.url, tmp_path, servable("qwen3_moe"))
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<new>"])
    with pytest.raises(InputError, match="tokenizer"):
        connect(server.url, tmp_path, servable(), tokenizer=tokenizer)
    with pytest.raises(InputError, match="--max-lora-rank"):
        connect(server.url, tmp_path, with_lora(servable(), r=32))


def test_a_run_learns_that_another_took_its_server(server, tmp_path):
    model = servable()
    first, second = connect(server.url, tmp_path, model), connect(server.url, tmp_path, model)
    with first.serving(model, 0), second.serving(model, 0), pytest.raises(GenerationError, match="another trainer"):
        first.generate(PROMPTS, GREEDY)


def test_a_folder_that_the_server_cannot_read_is_named_and_leaves_it_usable(server, tmp_path, monkeypatch):
    generator = connect(server.url, tmp_path, model := servable(), vllm_max_retries=0)
    with monkeypatch.context() as patch:
        patch.setattr(export, "save_base", lambda layers, folder: folder.mkdir(parents=True))
        with pytest.raises(GenerationError, match="vllm_weights_dir"), generator.serving(model, 0):
            pass
    assert_follows_updates(generator, model)


def test_waiting_behind_other_requests_is_no_timeout(server, tmp_path):
    """The server runs 32 at a time, and a single try must do."""
    generator = connect(server.url, tmp_path, model := servable(), vllm_max_retries=0)
    with generator.serving(model, 0):
        generator._client.timeout, began = 1.0, time.monotonic()
        completions = generator.generate([Prompt((5,), seed, 250) for seed in range(96)], Sampling())
    assert {len(completion.tokens) for completion in completions} == {250}
    assert time.monotonic() - began > 1, "this shows nothing unless the round outlasts the timeout"


@pytest.mark.parametrize("route", ["folder", "nccl"])
def test_two_processes_send_sharded_weights_and_share_a_failure(route, server, checkpoint, tmp_path):
    output = run_beside_vllm("sharded", route, checkpoint, tmp_path, server.url, in_two_processes=True)
    assert output.count("passed") == 2
