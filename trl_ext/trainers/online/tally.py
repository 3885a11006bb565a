"""What a run's rewards have come to, for the run to say if they taught nothing."""

from dataclasses import dataclass, field

import numpy as np

from trl_ext.trainers.online.groups import Group
from trl_ext.trainers.online.reports import varies

MOST_UNSCORED = 0.1  # of the completions, without a word


@dataclass
class Tally:
    completions: int = 0
    unscored: int = 0
    rewards_that_scored: list[str] = field(default_factory=list)
    first_reward: float | None = None
    varied_in_a_group: bool = False
    varied_at_all: bool = False

    def add(self, groups: list[Group], names: list[str]) -> None:
        for group in groups:
            scored = group.rewards[~np.isnan(group.rewards)].tolist()
            self.completions += len(group.rewards)
            self.unscored += len(group.rewards) - len(scored)
            if scored and self.first_reward is None:
                self.first_reward = scored[0]
            self.varied_in_a_group |= varies(group.rewards)
            self.varied_at_all |= any(reward != self.first_reward for reward in scored)
            applied = {name for name, scores in zip(names, group.scores.T, strict=True) if not np.isnan(scores).all()}
            self.rewards_that_scored = sorted({*self.rewards_that_scored, *applied})

    def warnings(self, names: list[str], needs_spread: bool, compares_prompts: bool) -> list[str]:
        if not self.completions:
            return []
        if names and self.unscored == self.completions:
            return [f"Every reward was None, for all {self.completions:,} completions, so the rewards taught nothing."]
        found = [f"The reward `{name}` was always None." for name in names if name not in self.rewards_that_scored]
        if names and self.unscored > MOST_UNSCORED * self.completions:
            found.append(f"{self.unscored:,} of the {self.completions:,} completions got no reward.")
        if needs_spread and not (self.varied_at_all if compares_prompts else self.varied_in_a_group):
            found.append("No prompt's completions ever differed in reward, so the rewards taught nothing.")
        return found
