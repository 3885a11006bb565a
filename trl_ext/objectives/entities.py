"""FPO, from trl-fpo: preferences with a score for how well an answer keeps to its prompt's named entities."""

import math
from collections.abc import Mapping
from statistics import pstdev

import torch
from torch import Tensor

from trl_ext.objectives.pairs import Pairs
from trl_ext.objectives.primitives import logistic


def fpo(
    pairs: Pairs,
    beta: float = 0.1,
    label_smoothing: float = 0.0,
    entity_weight: float = 1.0,
    chosen_mismatch: Tensor | float = 0.0,
    rejected_mismatch: Tensor | float = 0.0,
) -> Tensor:
    """DPO's loss with `entity_weight (rejected_mismatch - chosen_mismatch)` taken off its logit.

    The margin is our own definition. trl-fpo computes the mismatch and leaves it out, which is `entity_weight=0`.
    """
    return logistic(beta * pairs.margin - entity_weight * (rejected_mismatch - chosen_mismatch), label_smoothing)


def fpo_entity_score(prompt_entities: Mapping[str, int], response_entities: Mapping[str, int]) -> float:
    """A mismatch from 0 to 1 between two counts of entities: `tanh(KL + penalty / C)`, for `C` shared entities.

    The KL is from the softmax of the prompt's counts of those to that of the response's. A side with `k` entities of
    its own adds `k (k + 1) / 2` times the spread of its counts to the penalty. With none shared, the spreads are 1.
    """
    sides = prompt_entities, response_entities
    shared = sorted(prompt_entities.keys() & response_entities.keys())
    penalties = [math.comb(len(side) - len(shared) + 1, 2) for side in sides]
    if not shared:
        return math.tanh(sum(penalties))
    prompt, response = torch.tensor([[side[name] for name in shared] for side in sides]).double().log_softmax(1)
    spreads = [min(max(pstdev(side.values()), 0.1), 2) for side in sides]
    penalty = sum(spread * penalty for spread, penalty in zip(spreads, penalties, strict=True))
    return math.tanh((prompt.exp() @ (prompt - response)).item() + penalty / len(shared))
