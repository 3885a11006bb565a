from types import SimpleNamespace

import numpy as np
import torch

from trl_ext.rewards.reward_set import RewardSet
from trl_ext.runtime import Runtime

CPU = Runtime(torch.device("cpu"))


def call(rewards, completions, prompts=None, context=None, **columns):
    """As a trainer would, with one group."""
    count = len(completions)
    usual = {"groups": [0] * count, "stop_reasons": ["stop"] * count, "prompt_texts": ["q"] * count}
    usual |= {"trainer_state": SimpleNamespace(global_step=0), "log_extra": print, "log_metric": print}
    return rewards(prompts or ["q"] * count, completions, [[5]] * count, columns, **usual | (context or {}))


def score(reward, completions, prompts=None, context=None, timeout=30, **columns):
    """One reward's scores, with None where it gave None."""
    table = call(RewardSet([reward], CPU, timeout=timeout), completions, prompts, context, **columns)
    return [None if np.isnan(value) else value for value in table[:, 0].tolist()]
