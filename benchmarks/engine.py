"""Time the engine against padded rows, forward and backward. Needs only torch and transformers, and no download."""

import argparse
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, LlamaConfig

from trl_ext.engine import Engine
from trl_ext.sequences import TokenSequence

# Prompts, answers to each, and the longest prompt and answer. Lengths are drawn from a half to the whole of these.
SHAPES = {"pairs": (4, 2, 600, 250), "groups": (1, 8, 1000, 150), "nothing shared": (8, 1, 20, 700)}
VOCABULARY = 49152


def draw(prompts: int, answers: int, prompt_length: int, answer_length: int) -> list[TokenSequence]:
    rng, sequences = np.random.default_rng(0), []
    for _ in range(prompts):
        prompt = rng.integers(VOCABULARY, size=rng.integers(prompt_length // 2, prompt_length))
        for _ in range(answers):
            row = np.append(prompt, rng.integers(VOCABULARY, size=rng.integers(answer_length // 2, answer_length)))
            sequences.append(TokenSequence.of(row, np.arange(len(row)) >= len(prompt)))
    return sequences


def padded_step(model: Any, sequences: list[TokenSequence]) -> float:
    tokens, scored = (
        pad_sequence([torch.tensor(getattr(sequence, name)) for sequence in sequences], True).to(model.device)
        for name in ("tokens", "scored")
    )
    with torch.autocast(model.device.type, torch.bfloat16):
        loss = model(tokens.long(), labels=tokens.long().masked_fill(~scored, -100), use_cache=False).loss
    loss.backward()
    return loss.item()


def engine_step(engine: Engine, sequences: list[TokenSequence]) -> float:
    with engine.active():
        loss = -engine.score(sequences).logps.mean()
        loss.backward()
    return loss.item()


def measure(step: Callable[[], float], repeats: int) -> str:
    if on_gpu := torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
    loss, seconds = step(), []  # the first call warms up
    for _ in range(repeats):
        start = time.perf_counter()
        step()  # reading the loss waits for the device
        seconds.append(time.perf_counter() - start)
    memory = f"{torch.cuda.max_memory_allocated() / 1e9:.1f}" if on_gpu else ""
    return f"{np.median(seconds):.3f} | {memory} | {loss:.4f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--width", type=int, default=2048, help="a multiple of 256; the defaults make 1B weights")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=options.width,
        intermediate_size=4 * options.width,
        num_hidden_layers=options.layers,
        num_attention_heads=options.width // 64,
        num_key_value_heads=options.width // 256,
    )
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = AutoModelForCausalLM.from_config(config)
    engine = Engine(model, autocast=torch.bfloat16)
    print(f"{model.device}, trees: {engine.uses_trees}, fused attention: {engine.may_fuse}\n")
    print("| Rows | Path | Seconds | Peak GB | Loss |\n" + "|---" * 5 + "|")
    for name, shape in SHAPES.items():
        for path, step in {"padded": partial(padded_step, model), "engine": partial(engine_step, engine)}.items():
            print(f"| {name} | {path} | {measure(partial(step, draw(*shape)), options.repeats)} |", flush=True)
