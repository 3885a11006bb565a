"""DPO as a loop of your own. With the same rows in each step, it gives the weights that `DPOTrainer` gives."""

from typing import Any

import tyro
from torch import Tensor
from torch.nn.functional import logsigmoid

from trl_ext import Batch, Learner, LearnerConfig

BETA = 0.1
PAIRS_PER_STEP = 8


def margins(batch: Batch) -> Tensor:
    """Each pair has two sequences: first the chosen answer, and then the rejected one."""
    log_ratios = batch.sums(batch.scores.logps - batch.reference)
    return BETA * (log_ratios[0::2] - log_ratios[1::2])


def dpo_loss(batch: Batch) -> Tensor:
    """`batch` may be a part of the step, so the mean is taken as a sum over it, divided by the step's size."""
    return -logsigmoid(margins(batch)).sum() / len(batch.step.examples)


def train(learner: Learner, rows: Any) -> None:
    pairs = learner.encode(rows, "preference")
    for start in range(learner.global_step * PAIRS_PER_STEP, len(pairs), PAIRS_PER_STEP):
        some = pairs[start : start + PAIRS_PER_STEP]
        result = learner.forward_backward(some, dpo_loss, reference=True, coupling="example")
        learner.step({"rewards/accuracies": margins(result.batch) > 0})


def main(
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    data: str = "examples/data/quickstart/train.jsonl",
    output_dir: str = "outputs/dpo-loop",
) -> None:
    config = LearnerConfig(output_dir, learning_rate=2e-5, resume_from_checkpoint="auto")
    with Learner(model, config, reference=True) as learner:
        train(learner, data)
        learner.save_model()


if __name__ == "__main__":
    tyro.cli(main)
