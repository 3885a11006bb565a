"""Keep a gradient that is not finite from the weights."""

from typing import Any

import torch
from torch import Tensor

from trl_ext.data.problems import MOST_NAMED
from trl_ext.engine import Scores
from trl_ext.engine.sharding import is_shard
from trl_ext.step.batch import Step


def withhold_unless_finite(model: Any, accelerator: Any, loss: Tensor) -> bool:
    """Call this after a step's backward passes. Returns whether it is sound, alike on all processes."""
    if accelerator.scaler is not None or getattr(model, "fp16_enabled", bool)():
        return bool(loss.isfinite())  # a loss scaler skips such gradients itself, and provokes some to find its scale
    if hasattr(model, "was_step_applied"):  # DeepSpeed, which has already stepped or skipped
        return model.was_step_applied()
    gradients = [weight.grad for weight in model.parameters() if weight.grad is not None]
    norm = torch.nn.utils.get_total_norm([grad.to_local() if is_shard(grad) else grad for grad in gradients])
    if accelerator.reduce(norm.to(accelerator.device) + loss, "sum").isfinite():
        return True
    model.zero_grad()  # optimisers pass over weights that have no gradient, and leave their state as it is
    return False


def name_suspects(step: Step, scores: Scores) -> str:
    """The rows with scores that are not finite, or failing that, all."""
    columns = [scores.table, *(values[:, None].to(scores.table) for values in step.per_token.values())]
    is_faulty = step.layout(scores.table.device).rows(~torch.cat(columns, 1).isfinite().all(1)).any(1).tolist()
    groups = zip(step.examples, step.groups, strict=True)
    faulty = [example for example, group in groups if any(is_faulty[index] for index in group)]
    rows = sorted({(example.source or "", example.row) for example in faulty or step.examples})
    names = [f"{row} of {source}" if source else str(row) for source, row in rows[:MOST_NAMED]]
    more = f" and {len(rows) - MOST_NAMED:,} more" if len(rows) > MOST_NAMED else ""
    return f"{'The rows at fault' if faulty else 'Its rows'}: {', '.join(names)}{more}."
