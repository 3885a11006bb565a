"""Generate for a batch of prompts on all processes, and score what comes out."""

from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from trl_ext.data.media_rows import for_a_file
from trl_ext.errors import InputError
from trl_ext.generation.episodes import Episode, EpisodeRunner
from trl_ext.generation.interface import Completion, GenerationError, Generator, Sampling
from trl_ext.rewards.reward_set import RewardSet
from trl_ext.seeds import seed_from, seeded
from trl_ext.sequences import Example, share
from trl_ext.together import on_each
from trl_ext.trainers.online.groups import Group, Rollout, compact
from trl_ext.trainers.online.prompts import prompt_of

RolloutFunction = Callable[[list[Any]], dict[str, Any]]

NOT_COLUMNS = {"prompt", "completion", "completion_ids", "chat_template_kwargs", "tools"}
ENVIRONMENT = "environment"  # the name of its reward


@dataclass(frozen=True)
class RolloutRequest:
    examples: list[Example]
    size: int  # of each group
    seed: int
    sampling: Sampling


@dataclass
class Rollouts:
    """All processes call each method together, and all get every group.

    Args:
        serving: Opens the generator on the weights to sample from.
        rollout_func: The user's own way to generate, in place of the runner's.
    """

    args: Any
    runner: EpisodeRunner
    generator: Generator
    serving: Callable[[], AbstractContextManager[None]]
    rewards: RewardSet
    rollout_func: RolloutFunction | None = None

    def __post_init__(self) -> None:
        self.names = self.rewards.names + [ENVIRONMENT] * bool(self.runner.environment_factory)
        weights = self.args.reward_weights or [1.0] * len(self.rewards.names)
        if len(weights) != len(self.rewards.names):
            raise InputError(f"There are {len(self.rewards.names)} rewards and {len(weights)} `reward_weights`.")
        self.weights = np.array([*weights, 1.0][: len(self.names)])
        self.logged: dict[str, list[float]] = {}  # by the rewards, in the last `finish`
        self._in_background: list[Future[list[Episode]]] = []

    def start(self, request: RolloutRequest, in_background: bool = False) -> Future[list[Episode]]:
        """Run this process's share of the episodes."""
        self.wait()
        run, future = partial(self._run, request), Future[list[Episode]]()
        with self.serving():
            if in_background:
                pool = ThreadPoolExecutor(1)
                self._in_background.append(future := pool.submit(run))
                pool.shutdown(wait=False)
                return future
            try:
                with seeded(seed_from(request.seed, self.args.process_index)):
                    future.set_result(run())
            except Exception as error:
                future.set_exception(error)
        return future

    def wait(self) -> None:
        wait(self._in_background)
        self._in_background.clear()

    def finish(self, request: RolloutRequest, future: Future[list[Episode]], state: Any) -> list[Group]:
        runtime = self.args.runtime
        episodes = list(chain(*on_each(runtime, lambda: compact(future.result()), error_type=GenerationError)))
        own = future.result()
        first, end = self._share(len(request.examples))
        mine, environments = (
            episodes[first * request.size : end * request.size],
            [episode.environment for episode in own],
        )
        with seeded(seed_from(request.seed, self.args.process_index, 1)):
            parts = on_each(
                runtime, lambda: self._score(mine, environments, request.size, state), error_type=GenerationError
            )
        scores, extras = np.concatenate([part[0] for part in parts]), list(chain(*(part[1] for part in parts)))
        self.logged = defaultdict(list)
        for name, value in chain(*(part[2] for part in parts)):
            self.logged[name].append(value)
        totals = np.where(np.isnan(scores).all(1), np.nan, np.nansum(scores * self.weights, 1))
        places = [slice(start, start + request.size) for start in range(0, len(episodes), request.size)]
        return [
            Group(example, episodes[place], scores[place], totals[place], extras[place])
            for example, place in zip(request.examples, places, strict=True)
        ]

    @property
    def _keeps_groups_whole(self) -> bool:
        """An environment stays in its process, where the rewards of its group need it."""
        return bool(self.runner.environment_factory)

    def _share(self, total: int) -> tuple[int, int]:
        return share(total, self.args.process_index, self.args.world_size)

    def _run(self, request: RolloutRequest) -> list[Episode]:
        unit = request.size if self._keeps_groups_whole else 1
        first, end = (bound * unit for bound in self._share(len(request.examples) * request.size // unit))
        episodes, drawn = [], Counter[int]()  # a row that comes twice draws afresh
        for number, example in enumerate(request.examples):
            if members := range(max(0, first - number * request.size), min(request.size, end - number * request.size)):
                prompt, fields = prompt_of(example), example.fields or {}
                seeds = (seed_from(request.seed, example.row, drawn[example.row] + member) for member in members)
                episodes += [Episode(fields, prompt.tokens.tolist(), seed, prompt.media) for seed in seeds]
            drawn[example.row] += request.size
        if self.rollout_func and episodes:
            prompts = [for_a_file({"prompt": it.fields["prompt"]})["prompt"] for it in episodes]
            return self._from_users(self.rollout_func(prompts), episodes, request.sampling)
        return self.runner.run(episodes, self.generator, request.sampling)

    def _from_users(self, output: dict[str, Any], episodes: list[Episode], sampling: Sampling) -> list[Episode]:
        for name in ("prompt_ids", "completion_ids"):
            if len(output.get(name) or ()) != len(episodes) or not all(map(len, output[name])):
                raise InputError(
                    f"`rollout_func` must return `{name}` with tokens for each of {len(episodes)} prompts."
                )
        for number, episode in enumerate(episodes):
            own = {name: values[number] if isinstance(values, list) else values for name, values in output.items()}
            prompt, tokens = list(own.pop("prompt_ids")), list(own.pop("completion_ids"))
            if episode.media and prompt[: (end := episode.media[-1].end)] != episode.prompt_tokens[:end]:
                raise InputError("The `prompt_ids` of `rollout_func` must keep the processor's image and audio tokens.")
            episode.prompt_tokens = prompt
            sampled = [bool(flag) for flag in own.pop("env_mask", None) or [True] * len(tokens)]
            if len(sampled) != len(tokens) or not any(sampled):
                raise InputError("Each `env_mask` of `rollout_func` must be as long as its completion, and hold a 1.")
            logps = [logp for logp, flag in zip(own.pop("logprobs", None) or (), sampled, strict=False) if flag]
            completion = Completion(tokens, logps, "stop" if tokens[-1] in sampling.stop_tokens else "length")
            self.runner.add_turn(episode, completion, sampling)
            episode.sampled, episode.fields = sampled, episode.fields | own
        return episodes

    def _score(
        self, episodes: list[Rollout], environments: list[Any], size: int, state: Any
    ) -> tuple[np.ndarray, list[dict[str, Any]], list[tuple[str, float]]]:
        extras: list[dict[str, Any]] = [{} for _ in episodes]
        metrics: list[tuple[str, float]] = []

        def log_extra(column: str, values: list[Any]) -> None:
            for extra, value in zip(extras, values, strict=True):
                extra[column] = value

        names = {name for episode in episodes for name in episode.fields} - NOT_COLUMNS
        scores = self.rewards(
            [episode.fields["prompt"] for episode in episodes],
            [episode.completion for episode in episodes],
            [episode.tokens for episode in episodes],
            {name: [episode.fields.get(name) for episode in episodes] for name in sorted(names)},
            trainer_state=state,
            log_extra=log_extra,
            log_metric=lambda name, value: metrics.append((name, float(value))),
            groups=[number // size for number in range(len(episodes))],
            stop_reasons=[episode.stop_reason for episode in episodes],
            prompt_texts=[self.runner.encoder.tokenizer.decode(episode.prompt_tokens) for episode in episodes],
            **({"environments": environments} if self._keeps_groups_whole else {}),
        )
        if self._keeps_groups_whole:
            scores = np.column_stack([scores, np.array([it.environment_reward for it in episodes], dtype=float)])
        return scores, extras, metrics
