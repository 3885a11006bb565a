"""Ways to roll out, each against the plain one. A tiny model serves where the method is measured and not the engine."""

import random
import statistics
import tempfile
import time
from contextlib import nullcontext
from typing import Any

import torch
import tyro
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, PrinterCallback, TrainerCallback

from benchmarks.host import tokenizer_of_numbers
from benchmarks.logs import episode
from benchmarks.workloads import MODEL
from trl_ext import GRPOConfig, GRPOTrainer
from trl_ext.generation.interface import Sampling
from trl_ext.generation.local_model import LocalModel

TEMPLATE = "{% for message in messages %}{{ message.content }} <end> {% endfor %}"
TURNS, LENGTH = 3, 16
MEDIAN_DELAY, SPREAD = 0.1, 1.3  # of a log-normal: one delay in a hundred is over 2 seconds


class SlowEnvironment:
    def reset(self, **_: Any) -> None:
        self.turns = 0

    def step(self, reply: str) -> tuple[str, float, bool]:
        time.sleep(MEDIAN_DELAY * random.lognormvariate(0, SPREAD))
        self.turns += 1
        return "5", len(reply) / 10, self.turns == TURNS


class TokenBudget(TrainerCallback):
    """Stops a run once it has sampled so many tokens."""

    def __init__(self, tokens: int) -> None:
        self.left = float(tokens)

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        self.left -= logs.get("completions/mean_length", 0) * args.rows_per_round
        control.should_training_stop |= self.left <= 0


def build(folder: str, arguments: dict[str, Any], seed: int = 0, **options: Any) -> GRPOTrainer:
    tokenizer: PreTrainedTokenizerFast = tokenizer_of_numbers()
    tokenizer.chat_template = TEMPLATE
    torch.manual_seed(seed)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes))
    settings = {"per_device_train_batch_size": 32, "logging_steps": 1, "save_strategy": "no", "disable_tqdm": True}
    config = GRPOConfig(folder, use_cpu=True, seed=seed, lr_scheduler_type="constant", **settings, **options)
    rows = [{"prompt": [{"role": "user", "content": str(number)}]} for number in range(2, 102)]
    trainer = GRPOTrainer(model, args=config, train_dataset=rows, processing_class=tokenizer, **arguments)
    trainer.remove_callback(PrinterCallback)
    return trainer


def asynchronous(steps: int = 20) -> None:
    """Episodes a second, with an environment whose delays have a long tail."""
    for is_asynchronous in (False, True):
        with tempfile.TemporaryDirectory() as folder:
            options = {"asynchronous": is_asynchronous, "max_steps": steps, "max_completion_length": 64}
            trainer = build(
                folder, {"environment_factory": SlowEnvironment}, stop_strings=list("0123456789"), **options
            )
            began = time.perf_counter()
            trainer.train()
            rate = steps * trainer.args.rows_per_round / (time.perf_counter() - began)
        restarts = statistics.fmean(line.get("sample/restarts", 0) for line in trainer.state.log_history[:steps])
        print(f"asynchronous={is_asynchronous}: {rate:.1f} episodes a second, {restarts:.0%} of groups restarted")


def branching(tokens: int = 15_000, seeds: int = 5) -> None:
    """The held-out reward after equally many sampled tokens."""

    def low(completion_ids: list[list[int]], **_: Any) -> list[float]:
        return [sum(token < 250 for token in answer) / LENGTH for answer in completion_ids]

    held_out = [{"prompt": [{"role": "user", "content": str(number)}]} for number in range(200, 232)]
    for fork_at in (None, "tokens"):
        results = []
        for seed in range(seeds):
            with tempfile.TemporaryDirectory() as folder:
                options = {"fork_at": fork_at, "learning_rate": 0.01, "max_completion_length": LENGTH}
                arguments = {"reward_funcs": low, "callbacks": [TokenBudget(tokens)]}
                trainer = build(folder, arguments, seed, max_steps=10**4, **options)
                trainer.train()
                results.append(trainer.evaluate(held_out)["eval_reward"])
        print(f"fork_at={fork_at}: {statistics.fmean(results):.3f} ± {statistics.stdev(results) / seeds**0.5:.3f}")


def reuse(episodes: int = 4, calls: int = 8, reply_tokens: int = 16) -> None:
    """The time of an agent's calls to a real model, with and without the keys of its earlier calls."""
    model = LocalModel(MODEL)
    generator = model.generator
    turns = [
        [model.prompt({"prompt": call["request"]["messages"]}, 0, reply_tokens) for call in turn]
        for turn in zip(*(episode(number, calls) for number in range(episodes)), strict=True)
    ]
    model.generate(turns[0][:1], Sampling(), is_chat=True)  # so that the self-check is not timed
    for keeps_keys in (False, True):
        began = time.process_time()
        with generator.serving(model.model, 0) if keeps_keys else nullcontext():
            for prompts in turns:
                with nullcontext() if keeps_keys else generator.serving(model.model, 0):
                    generator.generate(prompts, Sampling())
        print(f"keeps_keys={keeps_keys}: {time.process_time() - began:.1f} processor seconds")


if __name__ == "__main__":
    tyro.extras.subcommand_cli_from_dict({"asynchronous": asynchronous, "branching": branching, "reuse": reuse})
