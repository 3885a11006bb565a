"""Completions in, scores out."""

from trl_ext.rewards.form import default, format
from trl_ext.rewards.group_judge import JudgeReward
from trl_ext.rewards.llm_judge import LLMJudge
from trl_ext.rewards.model import RewardModel
from trl_ext.rewards.programs import CodeReward, code
from trl_ext.rewards.routing import Router
from trl_ext.rewards.verifiers import gsm8k, math, mcqa, multimodal, reasoning, soft_math

__all__ = [
    "CodeReward",
    "JudgeReward",
    "LLMJudge",
    "RewardModel",
    "Router",
    "code",
    "default",
    "format",
    "gsm8k",
    "math",
    "mcqa",
    "multimodal",
    "reasoning",
    "soft_math",
]
