from types import SimpleNamespace

import numpy as np
import torch

from trl_ext.rewards.reward_set import RewardSet


def config(**overrides):
    values = {"device": torch.device("cpu"), "bf16": False, "trust_remote_code": False, "deepspeed_plugin": None}
    return SimpleNamespace(**values | {"chat_template_kwargs": None, "reward_timeout": 30} | overrides)


def call(rewards, completions, prompts=None, context=None, **columns):
    """As a trainer would, with one group."""
    count = len(completions)
    usual = {"groups": [0] * count, "stop_reasons": ["stop"] * count, "prompt_texts": ["q"] * count}
    usual |= {"trainer_state": SimpleNamespace(global_step=0), "log_extra": print, "log_metric": print}
    return rewards(prompts or ["q"] * count, completions, [[5]] * count, columns, **usual | (context or {}))


def score(reward, completions, prompts=None, context=None, args=None, **columns):
    """One reward's scores, with None where it gave None."""
    table = call(RewardSet([reward], args or config()), completions, prompts, context, **columns)
    return [None if np.isnan(value) else value for value in table[:, 0].tolist()]
