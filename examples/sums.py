"""Teach SmolLM2-135M-Instruct to answer sums rightly and briefly, by GRPO, and print its held-out reward.

python examples/sums.py
python examples/sums.py --vllm_url http://127.0.0.1:8000
"""

import random
import re
from typing import Any

import tyro

from trl_ext import GRPOConfig, GRPOTrainer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def right_and_brief(completions: list[Any], answer: list[str], stop_reasons: list[str], **_: Any) -> list[float]:
    """1 if the model ends its turn in time, and the last number that it wrote is the sum."""
    numbers = (re.findall(r"\d+", completion[0]["content"]) for completion in completions)
    return [
        float(found[-1:] == [gold] and end == "stop")
        for found, gold, end in zip(numbers, answer, stop_reasons, strict=True)
    ]


def make_rows() -> list[dict[str, Any]]:
    """No sum comes twice, in either order."""
    pairs = [(first, second) for first in range(2, 30) for second in range(2, first + 1)]
    random.Random(0).shuffle(pairs)
    return [{"prompt": [{"role": "user", "content": f"What is {a} + {b}?"}], "answer": str(a + b)} for a, b in pairs]


def main(output_dir: str = "outputs/sums", vllm_url: str | None = None) -> None:
    config = GRPOConfig(
        output_dir,
        learning_rate=1e-5,
        lr_scheduler_type="constant",
        max_steps=16,
        per_device_train_batch_size=64,
        max_completion_length=16,
        activation_checkpointing=False,
        save_strategy="no",
        logging_steps=1,
        eval_strategy="steps",
        eval_steps=4,
        eval_on_start=True,
        per_device_eval_batch_size=32,
        num_generations_eval=2,
        **({"use_vllm": True, "vllm_mode": "server", "vllm_server_base_url": vllm_url} if vllm_url else {}),
    )
    rows = make_rows()
    trainer = GRPOTrainer(MODEL, right_and_brief, config, train_dataset=rows[64:], eval_dataset=rows[:64])
    trainer.train()
    trainer.save_model()
    trainer.end()
    for line in trainer.state.log_history:
        if "eval_reward" in line:
            print(f"step {line['step']:3}  {line['eval_reward']:.2f}  {'#' * round(40 * line['eval_reward'])}")


if __name__ == "__main__":
    tyro.cli(main)
