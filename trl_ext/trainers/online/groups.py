"""Score each prompt's completions with the run's rewards."""

from collections import defaultdict
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from trl_ext.errors import InputError, RewardError, logger, printable
from trl_ext.generation.agents.runner import ROW, AgentRunner
from trl_ext.generation.episodes import Episode
from trl_ext.generation.interface import GenerationError
from trl_ext.rewards.reward_set import RewardSet
from trl_ext.seeds import seed_from, seeded
from trl_ext.sequences import Example, batched, share
from trl_ext.together import on_each
from trl_ext.trainers.learner.rollout import Rollout
from trl_ext.trainers.learner.sampler import RolloutRequest, Sampler
from trl_ext.trainers.run.lifecycle import Run

NOT_COLUMNS = {"prompt", "completion", "completion_ids", "chat_template_kwargs", "tools", ROW}
MOST_BARREN = 3  # batches in a row in which no agent gets as far as a call


@dataclass
class Group:
    """The episodes of one prompt."""

    example: Example
    episodes: list[Rollout]
    scores: np.ndarray  # [episodes, rewards], NaN where one does not apply
    rewards: np.ndarray  # [episodes], the weighted sum; NaN where none applies
    extras: list[dict[str, Any]]  # what rewards logged for each episode
    advantages: np.ndarray | None = None  # [episodes], the mean over each one's tokens, once a policy loss has them


class GroupScorer:
    """All processes call each method together. Each scores a share of the groups, and all get every group."""

    def __init__(self, run: Run, sampler: Sampler, rewards: RewardSet) -> None:
        self._run, self.sampler, self._rewards = run, sampler, rewards
        self.names = list(rewards.names)
        weights = list(run.args.reward_weights or [1.0] * len(self.names))
        if len(weights) != len(self.names):
            raise InputError(f"There are {len(self.names)} rewards and {len(weights)} `reward_weights`.")
        if sampler.runner.reward_name:
            self.names.append(sampler.runner.reward_name)
            weights.append(1.0)
        self.weights = np.array(weights, dtype=float)
        self.logged: dict[str, list[float]] = {}  # by the rewards, in the last `finish`
        self._failures_shown: set[str] = set()
        self._barren = 0

    def roll_out(self, request: RolloutRequest) -> list[Group]:
        return self.finish(request, self.sampler.start(request))

    def finish(self, request: RolloutRequest, future: Future[list[Episode]]) -> list[Group]:
        """`future` is what the sampler's `start` gave for the request."""
        runtime, size = self._run.args.runtime, request.size
        episodes = self.sampler.gather(future)
        first, end = share(len(request.examples), runtime.rank, runtime.world_size)
        own, environments = episodes[first * size : end * size], [episode.environment for episode in future.result()]
        with seeded(seed_from(request.seed, runtime.rank, 1)):
            parts = on_each(runtime, lambda: self._score(own, environments, size), error_type=GenerationError)
        score_parts, extra_parts, logged_parts = zip(*parts, strict=True)
        scores, extras = np.concatenate(score_parts), list(chain(*extra_parts))
        self.logged = defaultdict(list)
        for name, value in chain(*logged_parts):
            self.logged[name].append(value)
        totals = np.where(np.isnan(scores).all(1), np.nan, np.nansum(scores * self.weights, 1))
        if isinstance(self.sampler.runner, AgentRunner):
            self._note_failures(episodes, extras)
        groups = []
        for example, members in zip(request.examples, batched(range(len(episodes)), size), strict=True):
            if kept := [number for number in members if episodes[number].messages]:  # an agent may have made no call
                own, own_extras = [episodes[number] for number in kept], [extras[number] for number in kept]
                groups.append(Group(example, own, scores[kept], totals[kept], own_extras))
        return groups

    def _note_failures(self, episodes: list[Rollout], extras: list[dict[str, Any]]) -> None:
        self.logged["agent/frac_failed"] = [float(bool(episode.failure)) for episode in episodes]
        for episode, extra in zip(episodes, extras, strict=True):
            if not episode.failure:
                continue
            extra["failure"] = episode.failure.summary
            if (kind := episode.failure.summary.partition(":")[0]) not in self._failures_shown:
                self._failures_shown.add(kind)
                shown = printable(episode.failure.traceback)
                logger.warning(f"An agent failed. `agent/frac_failed` counts such episodes.\n{shown}")
        self._barren = 0 if any(episode.messages for episode in episodes) else self._barren + 1
        if self._barren >= MOST_BARREN:
            raise RewardError(f"In {MOST_BARREN} batches, no agent has called the model: {extras[0]['failure']}")

    def _score(
        self, episodes: list[Rollout], environments: list[Any], size: int
    ) -> tuple[np.ndarray, list[dict[str, Any]], list[tuple[str, float]]]:
        all_extras: list[dict[str, Any]] = [{} for _ in episodes]
        table = np.full((len(episodes), len(self.names)), np.nan)
        if self.sampler.runner.reward_name:
            table[:, -1] = np.array([episode.environment_reward for episode in episodes], dtype=float)
        kept = [number for number, episode in enumerate(episodes) if not episode.failure]
        episodes, extras = [episodes[number] for number in kept], [all_extras[number] for number in kept]
        metrics: list[tuple[str, float]] = []

        def log_extra(column: str, values: list[Any]) -> None:
            for extra, value in zip(extras, values, strict=True):
                extra[column] = value

        names = {name for episode in episodes for name in episode.fields} - NOT_COLUMNS
        table[kept, : len(self._rewards.names)] = self._rewards(
            [episode.asked or episode.fields["prompt"] for episode in episodes],
            [episode.completion for episode in episodes],
            [episode.tokens for episode in episodes],
            {name: [episode.fields.get(name) for episode in episodes] for name in sorted(names)},
            trainer_state=self._run.trainer.state,
            log_extra=log_extra,
            log_metric=lambda name, value: metrics.append((name, float(value))),
            groups=[number // size for number in kept],
            stop_reasons=[episode.stop_reason for episode in episodes],
            prompt_texts=[self.sampler.runner.encoder.tokenizer.decode(episode.prompt_tokens) for episode in episodes],
            **({"environments": environments} if self.sampler.keeps_groups_whole else {}),
        )
        return table, all_extras, metrics
