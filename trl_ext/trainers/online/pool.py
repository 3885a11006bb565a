"""Keep episodes running across steps, and give each round the groups that have ended."""

import threading
from collections import deque
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from math import ceil
from typing import NamedTuple

import torch

from trl_ext.errors import logger
from trl_ext.generation.call_queue import Caller
from trl_ext.generation.episodes import Episode
from trl_ext.generation.interface import GenerationError
from trl_ext.generation.waiting import in_own_thread
from trl_ext.seeds import seed_from
from trl_ext.sequences import Example, share
from trl_ext.together import on_each
from trl_ext.trainers.learner.sampler import TRAINING, RolloutRequest, Sampler
from trl_ext.trainers.run.cursor import PromptCursor
from trl_ext.trainers.run.lifecycle import Run

Key = tuple[int, int]  # a prompt's batch, and its place in that


class Position(NamedTuple):
    """Which prompts rounds have taken: all before the batch `first`, and these."""

    first: int = 0
    later: tuple[Key, ...] = ()


@dataclass(eq=False)
class _Flight:
    """A group that is running, or has ended and waits for its round."""

    key: Key
    began: int  # the step
    attempt: int
    callers: list[Caller] = field(default_factory=list)
    parts: list[Future[list[Episode]]] = field(default_factory=list)
    own: slice = field(default_factory=lambda: slice(None))  # of the episodes in `parts`

    def has_ended(self) -> bool:
        return all(part.done() for part in self.parts)

    def raise_any_error(self) -> None:
        for part in self.parts:
            if part.done():
                part.result()

    def give_up(self) -> None:
        for caller in self.callers:
            caller.close()


class EpisodePool:
    """All processes call each method together. Each runs a share of the groups, and takes its own that have ended.

    A group that would be staler than `max_staleness` is begun anew. If it is late again, its round waits for it. So
    every prompt is trained on once, however slow it is.
    """

    def __init__(self, run: Run, sampler: Sampler, cursor: PromptCursor) -> None:
        self._run, self._args, self._sampler, self._cursor = run, run.args, sampler, cursor
        self._one_at_a_time = threading.Lock()  # for a `rollout_func`
        self._is_asynchronous = not self._args.vllm_overlap  # which never restarts a group
        self._flights: list[_Flight] = []
        self.go_to(Position(), rounds=0)
        if self._is_asynchronous and self._args.max_concurrent_rollouts < (least := 2 * self._args.rows_per_round):
            logger.warning(
                f"No episode can run ahead, so each step waits for its slowest. Raise `max_concurrent_rollouts` to at "
                f"least {least}, which is two rounds."
            )

    def go_to(self, position: Position, rounds: int) -> None:
        """Give up all that is running. `rounds` have been taken."""
        for flight in self._flights:
            flight.give_up()
        self._flights, self.position = [], position
        self._taken = self._launched = rounds
        self._cursor.seek(position.first)
        self._sizes: dict[int, int] = {}  # of each batch, which is also that of the round with its number
        self._examples: dict[Key, Example] = {}  # drawn, and not yet taken
        self._to_launch: deque[Key] = deque()

    def take(self) -> tuple[RolloutRequest, Future[list[Episode]]]:
        """The next round's prompts, and this process's episodes for them."""
        args, own = self._args, Future[list[Episode]]()
        with ExitStack() as serving:
            serving.enter_context(self._sampler.serving())
            self._launch_ahead()
            # Serving ends before the results are shared, as a sharded model needs all processes while any generates.
            ages = dict(chain(*on_each(args.runtime, partial(self._take_own, own), serving.close, GenerationError)))
        self._run.metrics.add(
            {
                "sample/staleness_mean": torch.tensor([age for age, _ in ages.values()]),
                "sample/staleness_max": torch.tensor(max(age for age, _ in ages.values())),
                "sample/restarts": torch.tensor([attempt for _, attempt in ages.values()]),
            }
        )
        examples = [self._examples.pop(key) for key in ages]
        first = min((batch for batch, _ in self._examples), default=self._cursor.drawn)
        self.position = Position(first, tuple(key for key in (*self.position.later, *ages) if key[0] >= first))
        self._taken += 1
        return self._request(examples, self._taken - 1), own

    def _launch_ahead(self) -> None:
        """Half of the staleness that is allowed goes to running ahead, and half is left for slow episodes."""
        args = self._args
        ahead = ceil(args.stale_steps // args.steps_per_round / 2)
        if self._is_asynchronous:
            ahead = min(ahead, args.max_concurrent_rollouts // args.rows_per_round - 1)
        if not args.dynamic_sampling:
            ahead = min(ahead, ceil((self._run.max_steps - self._run.step) / args.steps_per_round) - 1)
        while self._launched <= self._taken + max(0, ahead):
            while self._launched not in self._sizes or len(self._to_launch) < self._sizes[self._launched]:
                self._draw()
            keys = [self._to_launch.popleft() for _ in range(self._sizes[self._launched])]
            self._flights += self._launch(keys[slice(*self._own_share(len(keys)))], attempt=0)
            self._launched += 1

    def _draw(self) -> None:
        batch = self._cursor.drawn
        examples = self._cursor.draw()
        self._sizes[batch] = len(examples)
        for place, example in enumerate(examples):
            if (batch, place) not in self.position.later:
                self._examples[batch, place] = example
                self._to_launch.append((batch, place))

    def _take_own(self, result: Future[list[Episode]]) -> list[tuple[Key, tuple[int, int]]]:
        args, step = self._args, self._run.step
        for place, flight in enumerate(self._flights):
            if step - flight.began > args.stale_steps:
                flight.give_up()
                (self._flights[place],) = self._launch([flight.key], flight.attempt + 1)
        first, end = self._own_share(self._sizes[self._taken])
        may_restart = self._is_asynchronous
        is_last_chance = [step + args.steps_per_round - it.began > args.stale_steps for it in self._flights]
        due = [
            it
            for it, last in zip(self._flights, is_last_chance, strict=True)
            if last and (it.attempt or not may_restart)
        ]

        def chosen() -> list[_Flight]:
            ended = [flight for flight in self._flights if flight.has_ended() and flight not in due]
            return (due + sorted(ended, key=lambda flight: flight.began))[: end - first]

        def is_ready() -> bool:
            for flight in self._flights:
                flight.raise_any_error()
            return sum(flight.has_ended() for flight in chosen()) == end - first

        self._sampler.queue.serve_until(is_ready)
        taken = [flight for flight in chosen() if flight.has_ended()]
        self._flights = [flight for flight in self._flights if flight not in taken]
        groups = ([episode for part in flight.parts for episode in part.result()][flight.own] for flight in taken)
        result.set_result(list(chain(*groups)))
        return [(flight.key, (step - flight.began, flight.attempt)) for flight in taken]

    def _launch(self, keys: list[Key], attempt: int) -> list[_Flight]:
        sampler, size = self._sampler, self._args.num_generations
        flights = [_Flight(key, self._run.step, attempt) for key in keys]
        requests = [self._request([self._examples[key]], *key, attempt) for key in keys]
        groups = [sampler.episodes_of(request, 0, size) for request in requests]
        if sampler.rollout_func and keys:
            caller = sampler.queue.caller()
            part = in_own_thread(partial(self._run_users, list(chain(*groups)), caller))
            for number, flight in enumerate(flights):
                flight.callers = [caller]  # they began together, so they are given up together
                flight.parts, flight.own = [part], slice(number * size, (number + 1) * size)
            return flights
        for flight, episodes in zip(flights, groups, strict=True):
            flight.callers = [sampler.queue.caller() for _ in episodes]
            pairs = zip(episodes, flight.callers, strict=True)
            flight.parts = [in_own_thread(partial(self._run_one, *pair)) for pair in pairs]
        return flights

    def _run_one(self, episode: Episode, caller: Caller) -> list[Episode]:
        try:
            return self._sampler.runner.run([episode], caller, self._sampler.sampling)
        finally:
            caller.close()

    def _run_users(self, episodes: list[Episode], caller: Caller) -> list[Episode]:
        try:
            with self._one_at_a_time, caller.queue.using_the_server(caller):
                return self._sampler.run(episodes, self._sampler.sampling)
        finally:
            caller.close()

    def _request(self, examples: list[Example], *keys: int) -> RolloutRequest:
        seed = seed_from(self._args.seed, TRAINING, *keys)
        return RolloutRequest(examples, self._args.num_generations, seed, self._sampler.sampling)

    def _own_share(self, groups: int) -> tuple[int, int]:
        return share(groups, self._args.process_index, self._args.world_size)
