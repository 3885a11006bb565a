"""Open a generator as a trainer would, and hold its output against transformers'."""

import torch
from peft import LoraConfig, get_peft_model

from tests.text import make_rows, tiny_tokenizer
from tests.vllm.servers import servable
from trl_ext.generation.interface import Prompt, Sampling
from trl_ext.generation.vllm import Demand, open_vllm
from trl_ext.generation.vllm.options import VLLMOptions
from trl_ext.runtime import Runtime

GAP = "sampling/sampling_logp_difference/max"
DEMAND = Demand(8, 256, 256)
GREEDY = Sampling(temperature=0)
# The second fills a block of vLLM's prefix cache, so that a stale cache shows.
PROMPTS = [Prompt((5, 6, 7), 1, 8), Prompt(tuple(range(10, 210)), 2, 8)]


def connect(
    url,
    folder,
    model,
    sampling=GREEDY,
    needs_logps=True,
    tokenizer=None,
    media=None,
    demand=DEMAND,
    runtime=None,
    **options,
):
    """Without a `url`, vLLM is colocated."""
    where = {"vllm_mode": "server", "vllm_server_base_url": url} if url else {}
    options = VLLMOptions(use_vllm=True, **where | options)
    options.validate_vllm()
    runtime, tokenizer = runtime or Runtime(model.device), tokenizer or tiny_tokenizer()
    return open_vllm(
        options, runtime, model, tokenizer, sampling, needs_logps, demand, media, output_dir=str(folder), seed=0
    )


def through(server, **options):
    """Settings under which GRPO learns in a few steps."""
    settings = {"optim": "adamw_torch", "learning_rate": 0.01, "per_device_train_batch_size": 32, "max_steps": 12}
    where = {"use_vllm": True, "vllm_mode": "server", "vllm_server_base_url": server.url}
    return {"rows": make_rows("chat_prompt", 1) * 48, "model": servable(), "max_completion_length": 2} | (
        settings | where | options
    )


def with_lora(model, **options):
    return get_peft_model(model, LoraConfig(**{"r": 4, "target_modules": "all-linear"} | options))


@torch.no_grad()
def update(model, seed):
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter += 0.1 * torch.randn(parameter.shape, generator=generator).to(parameter.device)


@torch.no_grad()
def plain_greedy(model, prompt):
    tokens = list(prompt.tokens)
    for _ in range(prompt.max_new_tokens):
        tokens.append(model(torch.tensor([tokens], device=model.device)).logits[0, -1].argmax().item())
    return tokens[len(prompt.tokens) :]


@torch.no_grad()
def plain_logps(model, prompt, tokens, temperature=1.0):
    ids = torch.tensor([[*prompt.tokens, *tokens]], device=model.device)
    logits = model(ids).logits[0, len(prompt.tokens) - 1 : -1]
    return (logits / temperature).log_softmax(-1)[range(len(tokens)), tokens].tolist()


def assert_follows_updates(generator, model):
    seen = []
    for version in range(3):
        update(model, version)
        with generator.serving(model, version):
            seen.append([completion.tokens for completion in generator.generate(PROMPTS, GREEDY)])
        assert seen[-1] == [plain_greedy(model, prompt) for prompt in PROMPTS]
    assert seen[0] != seen[1] != seen[2]


def assert_logps_agree(generator, model, sampling, version=0):
    with generator.serving(model, version):
        completions = generator.generate(PROMPTS, sampling)
    for prompt, completion in zip(PROMPTS, completions, strict=True):
        want = plain_logps(model, prompt, completion.tokens, sampling.temperature)
        torch.testing.assert_close(completion.logps, want, atol=2e-3, rtol=0)
