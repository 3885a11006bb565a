"""Advantage estimators. Each sees a whole round, and gives a value for every token.

`R` is an answer's summed reward, and a group holds the answers to one prompt. Masked tokens are skipped, and cost no
discount. A group whose rewards are all equal gets exactly 0 from its baseline.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

__all__ = ["ESTIMATORS", "Estimate", "Outcomes"]


@dataclass(frozen=True)
class Outcomes:
    """Each is [answers, tokens] unless it says otherwise."""

    token_rewards: Tensor
    mask: Tensor
    group: Tensor  # [answers]
    values: Tensor | None = None
    greedy_rewards: Tensor | None = None  # [answers], that of the greedy answer to the same prompt
    old_logps: Tensor | None = None
    sum_sq_probs: Tensor | None = None  # over the vocabulary
    reward_components: Tensor | None = None  # [answers, rewards], NaN where one does not apply

    def masked(self, values: Tensor | None) -> Tensor:
        assert values is not None
        return torch.where(self.mask.bool(), values, 0)

    @property
    def rewards(self) -> Tensor:
        return self.masked(self.token_rewards).sum(-1)

    def at_each_token(self, values: Tensor) -> Tensor:
        return self.masked(values[:, None])

    def group_total(self, values: Tensor) -> Tensor:
        """For each answer, the sum over its group."""
        _, group_ids = self.group.unique(return_inverse=True)
        return torch.zeros_like(values).index_add(0, group_ids, values.nan_to_num(0))[group_ids]

    def centred(self, values: Tensor, weights: Tensor | None = None) -> Tensor:
        """Subtract each group's weighted mean. A NaN is left out of the mean, and becomes 0."""
        weights = torch.where(values.isnan(), 0, torch.ones_like(values) if weights is None else weights)
        # Subtracting the group's maximum first makes equal rewards cancel exactly.
        offsets = (values - self.group_best(values)).nan_to_num(0)
        means = self.group_total(weights * offsets) / self.group_total(weights).clamp(min=1)
        return torch.where(values.isnan(), 0, offsets - means)

    def group_best(self, values: Tensor) -> Tensor:
        _, group_ids = self.group.unique(return_inverse=True)
        lowest = torch.full_like(values, -torch.inf)
        return lowest.scatter_reduce(0, group_ids, values.nan_to_num(-torch.inf), "amax")[group_ids]

    def group_std(self, values: Tensor) -> Tensor:
        sizes = self.group_total(values.isfinite().to(values.dtype))
        return (self.group_total(self.centred(values) ** 2) / (sizes - 1).clamp(min=1)).sqrt()

    def whitened(self, values: Tensor) -> Tensor:
        tokens = values[self.mask.bool()]
        return self.masked((values - tokens.mean()) / (spread(tokens) ** 2 + 1e-8).sqrt())

    def discounted(self, values: Tensor, rate: float) -> Tensor:
        """`sum_t = value_t + rate sum_next`."""
        sums, following, mask = torch.zeros_like(values), torch.zeros_like(values[:, 0]), self.mask.bool()
        for position in reversed(range(values.shape[1])):
            following = torch.where(mask[:, position], values[:, position] + rate * following, following)
            sums[:, position] = following
        return self.masked(sums)

    @property
    def compact_order(self) -> Tensor:
        """The positions of each row, with the unmasked ones first."""
        return (~self.mask.bool()).byte().argsort(dim=1, stable=True)


class Estimate(NamedTuple):
    advantages: Tensor
    returns: Tensor | None = None


def spread(values: Tensor) -> Tensor:
    """The standard deviation, or 0 for a single value."""
    return values.std() if len(values) > 1 else values.new_zeros(())


def gae(outcomes: Outcomes, gamma: float = 1.0, lam: float = 0.95, whiten: bool = True) -> Estimate:
    """`a_t = reward_t + gamma V_next - V_t + gamma lam a_next`. Schulman 2015, arXiv 1506.02438."""
    values, order = outcomes.masked(outcomes.values), outcomes.compact_order
    following = torch.nn.functional.pad(values.gather(1, order)[:, 1:], (0, 1))
    errors = outcomes.token_rewards + gamma * values.scatter(1, order, following) - values
    advantages = outcomes.discounted(errors, gamma * lam)
    return Estimate(outcomes.whitened(advantages) if whiten else advantages, advantages + values)


def grpo(outcomes: Outcomes, scale: str = "group", eps: float = 1e-4) -> Estimate:
    """`R` less its group's mean, over the spread of the `group`, the `batch` or `none`. Shao 2024, arXiv 2402.03300."""
    return Estimate(outcomes.at_each_token(outcomes.centred(outcomes.rewards) / _scale(outcomes, scale, eps)))


def gdpo(
    outcomes: Outcomes, weights: Sequence[float] | None = None, whiten_level: str = "sequence", eps: float = 1e-4
) -> Estimate:
    """Each reward standardised in its group, then their weighted sum in the batch. Liu 2026, arXiv 2601.05242."""
    assert outcomes.reward_components is not None
    parts = [
        outcomes.centred(rewards) / (outcomes.group_std(rewards) + eps) for rewards in outcomes.reward_components.T
    ]
    total = torch.stack(parts, 1) @ parts[0].new_tensor(weights or [1.0] * len(parts))
    if whiten_level == "token":
        return Estimate(outcomes.whitened(outcomes.at_each_token(total)))
    return Estimate(outcomes.at_each_token((total - total.mean()) / (spread(total) + eps)))


def rloo(outcomes: Outcomes) -> Estimate:
    """`R` less the mean of the others in its group. Ahmadian 2024, arXiv 2402.14740."""
    sizes = outcomes.group_total(torch.ones_like(outcomes.rewards))
    return Estimate(outcomes.at_each_token(outcomes.centred(outcomes.rewards) * sizes / (sizes - 1).clamp(min=1)))


def reinforce_pp(outcomes: Outcomes, gamma: float = 1.0) -> Estimate:
    """The reward to go, whitened over all tokens. Hu 2025, arXiv 2501.03262."""
    returns = outcomes.discounted(outcomes.token_rewards, gamma)
    return Estimate(outcomes.whitened(returns), returns)


def reinforce_pp_baseline(outcomes: Outcomes) -> Estimate:
    """`R` less its group's mean, whitened over all tokens. Hu 2025."""
    return Estimate(outcomes.whitened(grpo(outcomes, "none").advantages))


def remax(outcomes: Outcomes) -> Estimate:
    """The reward to go, less the reward of the greedy answer. Li 2023, arXiv 2310.10505."""
    assert outcomes.greedy_rewards is not None
    returns = outcomes.discounted(outcomes.token_rewards, 1.0)
    return Estimate(returns - outcomes.at_each_token(outcomes.greedy_rewards), returns)


def opo(outcomes: Outcomes) -> Estimate:
    """`R` less its group's mean weighted by length. Hao 2025, arXiv 2505.23585."""
    return Estimate(outcomes.at_each_token(outcomes.centred(outcomes.rewards, outcomes.mask.sum(-1).double())))


def pass_at_k(outcomes: Outcomes, scale: str = "group", eps: float = 1e-6) -> Estimate:
    """For a group's one best answer, its lead over the second. 0 for the others. Tang 2025, arXiv 2503.19595."""
    rewards = outcomes.rewards
    is_best = rewards == outcomes.group_best(rewards)
    lead = rewards - outcomes.group_best(rewards.masked_fill(is_best, -torch.inf))
    is_alone_ahead = is_best & (outcomes.group_total(is_best.double()) == 1) & (outcomes.group_std(rewards) > 0)
    return Estimate(outcomes.at_each_token(torch.where(is_alone_ahead, lead, 0) / _scale(outcomes, scale, eps)))


def gpg(outcomes: Outcomes) -> Estimate:
    """`R` less its group's mean, over the share of answers with any reward. Chu 2025, arXiv 2504.02546."""
    rewards = outcomes.rewards
    return Estimate(grpo(outcomes, "none").advantages * len(rewards) / rewards.count_nonzero().clamp(min=1))


def optimal_token_baseline(outcomes: Outcomes, zero_tail: bool = True) -> Estimate:
    """The reward to go, less its group's mean at the same token, weighted by the gradient's size so far. Li 2026.

    With `zero_tail`, there is no baseline where only one answer is that long.
    """
    returns, order = outcomes.discounted(outcomes.token_rewards, 1.0), outcomes.compact_order
    sizes = 1 - 2 * outcomes.masked(outcomes.old_logps).exp() + outcomes.masked(outcomes.sum_sq_probs)
    weights = outcomes.masked(outcomes.masked(sizes).cumsum(1)).gather(1, order)
    baselines = outcomes.group_total(returns.gather(1, order) * weights) / (outcomes.group_total(weights) + 1e-8)
    if zero_tail:
        baselines = baselines * (outcomes.group_total(outcomes.mask.double().gather(1, order)) > 1)
    return Estimate(outcomes.masked(returns - baselines.scatter(1, order, baselines)), returns)


ESTIMATORS: dict[str, Callable[..., Estimate]] = {
    estimator.__name__: estimator
    for estimator in (
        gae,
        grpo,
        gdpo,
        rloo,
        reinforce_pp,
        reinforce_pp_baseline,
        remax,
        opo,
        pass_at_k,
        gpg,
        optimal_token_baseline,
    )
}


def is_per_answer(estimator: str, options: dict[str, Any]) -> bool:
    """Whether it reads an answer's summed reward alone, and gives all its tokens the same advantage."""
    return estimator in ("grpo", "gdpo", "rloo", "pass_at_k", "gpg") and options.get("whiten_level") != "token"


def _scale(outcomes: Outcomes, scale: str, eps: float) -> Tensor | float:
    if scale == "none":
        return 1.0
    return {"group": outcomes.group_std, "batch": spread}[scale](outcomes.rewards) + eps
