"""GRPO as a loop of your own. With the same prompts in each step, it gives the weights that `GRPOTrainer` gives."""

import re
from collections.abc import Callable
from typing import Any

import torch
import tyro
from torch import Tensor

from trl_ext import Batch, Learner, LearnerConfig, Rollout

PROMPTS_PER_STEP, GROUP_SIZE = 4, 8


def right_and_brief(rollout: Rollout) -> float:
    """1 if the model ends its turn in time, and the last number that it wrote is the row's `answer`."""
    return float(rollout.stop_reason == "stop" and re.findall(r"\d+", rollout.text)[-1:] == [rollout.fields["answer"]])


def grpo_loss(batch: Batch) -> Tensor:
    """Each sample is trained on once, by the weights that drew it, so every ratio is 1 and nothing is clipped."""
    return -(batch.per_token["advantages"] * batch.scores.logps).sum() / batch.step.num_scored


def train(learner: Learner, rows: Any, reward: Callable[[Rollout], float]) -> None:
    prompts = learner.encode(rows, "prompt")
    for start in range(learner.global_step * PROMPTS_PER_STEP, len(prompts), PROMPTS_PER_STEP):
        groups = learner.sample(prompts[start : start + PROMPTS_PER_STEP], n=GROUP_SIZE)
        rewards = torch.tensor([[reward(rollout) for rollout in group] for group in groups])
        advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
        rollouts = [rollout for group in groups for rollout in group]
        per_sequence = {"advantages": advantages.flatten()}
        learner.forward_backward(rollouts, grpo_loss, per_sequence=per_sequence, coupling="sequence")
        learner.step({"reward": rewards})


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", output_dir: str = "outputs/grpo-loop") -> None:
    sums = [(first, second) for first in range(2, 10) for second in range(10, 18)]
    rows = [{"prompt": [{"role": "user", "content": f"What is {a} + {b}?"}], "answer": str(a + b)} for a, b in sums]
    config = LearnerConfig(output_dir, learning_rate=1e-5, max_completion_length=16, resume_from_checkpoint="auto")
    with Learner(model, config) as learner:
        train(learner, rows, right_and_brief)
        learner.save_model()


if __name__ == "__main__":
    tyro.cli(main)
