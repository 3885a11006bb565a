"""Train a real model with each method, and measure it on pairs that it has not seen. See docs/methods.md."""

import json
import random
import tempfile
from pathlib import Path

import tyro

import trl_ext
from benchmarks.workloads import BF16, MODEL, Row, say

# For each method: its learning rate, and what is measured.
METHODS = {
    "DPO": (1e-5, ("loss", "rewards/accuracies")),
    "SimPO": (1e-5, ("loss", "rewards/accuracies")),
    "ORPO": (5e-5, ("loss", "rewards/accuracies")),
    "KTO": (1e-5, ("loss", "rewards/margins")),
    "Reward": (5e-5, ("loss", "accuracy")),
}


def read_pairs(data: Path) -> list[Row]:
    """GSM8K's own solution to each question, against a model's wrong one."""
    files = (data / "gsm8k_test.jsonl", data / "gsm8k_model_solutions.jsonl")
    rows, attempts = ([json.loads(line) for line in file.read_bytes().splitlines()] for file in files)
    return [
        {
            "prompt": [say("user", row["question"])],
            "chosen": [say("assistant", row["answer"])],
            "rejected": [say("assistant", attempt["6b_finetuning"]["solution"])],
        }
        for row, attempt in zip(rows, attempts, strict=True)
        if not attempt["6b_finetuning"]["is_correct"]
    ]


def main(data: Path, methods: tuple[str, ...] = tuple(METHODS), training: int = 48, held_out: int = 32) -> None:
    """Print each method's held-out measures before and after one pass.

    Args:
        data: The folder with the data files.
        methods: Which to run.
        training: How many pairs to train on.
        held_out: How many pairs to measure on.
    """
    pairs = sorted(read_pairs(data), key=lambda pair: len(str(pair)))[: held_out + training]
    random.Random(0).shuffle(pairs)
    for method in methods:
        rate, measures = METHODS[method]
        with tempfile.TemporaryDirectory() as folder:
            config = getattr(trl_ext, f"{method}Config")(
                folder,
                bf16=BF16,
                learning_rate=rate,
                num_train_epochs=1,
                per_device_train_batch_size=4,
                activation_checkpointing=False,
                save_strategy="no",
                disable_tqdm=True,
            )
            trainer = getattr(trl_ext, f"{method}Trainer")(
                MODEL, args=config, train_dataset=pairs[held_out:], eval_dataset=pairs[:held_out]
            )
            before = trainer.evaluate()
            trainer.train()
            after = trainer.evaluate()
        for name in measures:
            print(
                f"| {method} | `eval_{name}` | {before[f'eval_{name}']:.3f} | {after[f'eval_{name}']:.3f} |", flush=True
            )
        del trainer


if __name__ == "__main__":
    tyro.cli(main)
