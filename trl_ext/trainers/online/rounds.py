"""The loop under every online method: generate a round, and take its steps."""

import json
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import asdict, dataclass, field, replace
from math import ceil, nan
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch

from trl_ext.data.problems import count_rows
from trl_ext.errors import RewardError, logger, printable
from trl_ext.generation.episodes import Episode
from trl_ext.generation.interface import GenerationError
from trl_ext.seeds import seed_from
from trl_ext.sequences import Example
from trl_ext.step.batch import Step
from trl_ext.step.loader import Clock, EpochClock, FixedLoader, Loader
from trl_ext.step.metrics import Means
from trl_ext.trainers.online import reports
from trl_ext.trainers.online.groups import Group
from trl_ext.trainers.online.rollouts import RolloutRequest
from trl_ext.trainers.online.sampling import SamplingTrainer
from trl_ext.trainers.online.tally import Tally

ROUND_FILE = "round.pt"
FLAT_GROUPS_BEFORE_WARNING = 8
TRAINING, EVALUATION = 0, 1  # keys for seeds


@dataclass
class _Loop:
    """Where a run stands. The first four go into checkpoints."""

    drawn: int = 0  # batches of prompts
    round: Step | None = None
    position: int = 0  # steps taken in the round
    tally: Tally | None = field(default_factory=Tally)  # None if the run began without one
    prompts: Iterator[list[Example]] | None = None
    ahead: tuple[RolloutRequest, Future[list[Episode]]] | None = None  # being generated during the update
    flat: list[Group] | None = field(default_factory=list)  # the groups so far, until rewards vary


class OnlineTrainer(SamplingTrainer):
    """A method chooses its examples and gives their loss. Prompts are drawn here: `Trainer`'s loader is a clock."""

    rows_are_fixed = False
    needs_spread: ClassVar[bool] = True  # of rewards, to learn from them

    def setup(self) -> None:
        super().setup()
        self.is_evaluating = False
        self._loop = _Loop()

    # What a method defines

    @property
    def compares_prompts(self) -> bool:
        """Whether it learns from rewards that differ only between groups."""
        return False

    def examples_from(self, groups: list[Group]) -> list[Example]:
        """By default, every episode."""
        return [Example((episode.sequence,), group.example.row) for group in groups for episode in group.episodes]

    def make_round(self, groups: list[Group], batch_size: int) -> Step:
        """All that is to be trained on, with whatever must be computed before the weights move."""
        return self.make_step(self.examples_from(groups), batch_size)

    def finish_step(self, step: Step) -> Step:
        """Called on each step's part of a round."""
        return step

    def end_round(self) -> None:
        """Skip the round's remaining steps."""
        self._loop.round = None

    # Rounds

    @property
    def means(self) -> Means:
        return self.eval_means if self.is_evaluating else self.train_means

    def roll_out(self, request: RolloutRequest) -> list[Group]:
        return self.rollouts.finish(request, self.rollouts.start(request), self.state)

    def begin_round(self, groups: list[Group]) -> None:
        self._loop.round, self._loop.position = self.make_round(groups, self.args.per_device_train_batch_size), 0
        sources = (group.example.source for group in groups for _ in group.episodes)
        self.count_tokens((episode.sequence for group in groups for episode in group.episodes), sources)

    def next_step(self) -> Step | None:
        """Groups stay side by side, so that a step shares their prompts."""
        if self._loop.round is None:
            return None
        size, parts = len(self._loop.round.examples), self.args.steps_per_pass
        part = self._loop.position % parts
        step = self._loop.round.part(list(range(ceil(size * part / parts), ceil(size * (part + 1) / parts))))
        self._loop.position += 1
        if self._loop.position == self.args.steps_per_round:
            self.end_round()
        return self.finish_step(step)

    def get_batch_samples(
        self, epoch_iterator: Iterator[list[Example]], num_batches: int, device: Any
    ) -> tuple[list[dict[str, Any]], None]:
        if self._loop.round is None and not self.has_ended():
            self.note_step_state(undo := ExitStack())
            try:
                self.begin_round(self._collect())
            except (GenerationError, RewardError) as error:
                undo.close()
                self.stop(error)
        if self.has_ended():  # with no batch, `Trainer` goes straight to saving
            return [], None
        samples, _ = super().get_batch_samples(epoch_iterator, num_batches, device)
        step = self.next_step()
        assert step is not None
        samples[-1] |= {"step": step, "examples": step.examples}
        return samples, None

    def note_step_state(self, undo: ExitStack) -> None:
        """A round that fails half way is drawn anew, and a step is taken anew from its round."""
        super().note_step_state(undo)
        loop = replace(self._loop, tally=deepcopy(self._loop.tally), prompts=None, ahead=None)
        undo.callback(setattr, self, "_loop", loop)

    def _collect(self) -> list[Group]:
        args, began = self.args, time.perf_counter()
        groups = self._next_groups()
        if args.dynamic_sampling:
            wanted, groups, batches = len(groups), list(filter(self._has_signal, groups)), 1
            while len(groups) < wanted and batches < args.max_sampling_batches:
                groups += filter(self._has_signal, self._next_groups())
                batches += 1
            groups = groups[:wanted]
            self.means.add(
                {"sampling/batches": torch.tensor(batches), "sampling/filled": torch.tensor(len(groups) / wanted)}
            )
        self.means.add({"generation_time": torch.tensor(time.perf_counter() - began)})
        return groups

    def _next_groups(self) -> list[Group]:
        request, future = self._loop.ahead or self._start_next()
        self._loop.ahead = None
        has_more = self.state.global_step + self.args.steps_per_round < self.state.max_steps
        if self.args.vllm_overlap and has_more and not future.exception():
            self._loop.ahead = self._start_next(skipped=1)
        groups = self._measured(self.rollouts.finish(request, future, self.state))
        self._loop.drawn += 1
        if self._loop.tally:
            self._loop.tally.add(groups, self.rollouts.names)
        self._watch_rewards(groups)
        self._write_samples(groups)
        return groups

    def _start_next(self, skipped: int = 0) -> tuple[RolloutRequest, Future[list[Episode]]]:
        self._loop.prompts = self._loop.prompts or self._prompt_loader().from_batch(self._loop.drawn)
        examples = next(self._loop.prompts)
        self.check_same_rows(self.train_dataset, examples)
        seed = seed_from(self.args.seed, TRAINING, self._loop.drawn + skipped)
        request = RolloutRequest(examples, self.args.num_generations, seed, self.sampling)
        return request, self.rollouts.start(request, in_background=self.args.vllm_overlap)

    def _measured(self, groups: list[Group]) -> list[Group]:
        logged = {name: torch.tensor(values) for name, values in self.rollouts.logged.items()}
        self.means.add(reports.rollout_metrics(groups, self.rollouts.names) | logged)
        return groups

    def _has_signal(self, group: Group) -> bool:
        name = self.args.dynamic_sampling_reward
        return reports.varies(group.scores[:, self.rollouts.names.index(name)] if name else group.rewards)

    def _watch_rewards(self, groups: list[Group]) -> None:
        if self._loop.flat is None or not self.needs_rewards:
            return
        self._loop.flat += groups
        sets = [group.rewards for group in self._loop.flat]
        if any(map(reports.varies, sets if self.args.num_generations > 1 else [np.concatenate(sets)])):
            self._loop.flat = None
        elif len(self._loop.flat) >= FLAT_GROUPS_BEFORE_WARNING or self.state.global_step + 1 >= self.state.max_steps:
            reason = reports.why_rewards_are_flat(self._loop.flat)
            logger.warning(
                f"Rewards have not varied for {len(self._loop.flat)} prompts, so they teach nothing. {reason}"
            )
            self._loop.flat = None

    def _write_samples(self, groups: list[Group]) -> None:
        args = self.args
        kept = sum(len(group.episodes) for group in groups) if args.log_completions else args.num_generations
        kept, printed = kept if self.record else 0, args.num_completions_to_print or 0
        needed = groups[: ceil(max(kept, printed) / args.num_generations)]
        samples = reports.samples_of(needed, self.rollouts.names, self.state.global_step + 1)
        if self.record:
            self.record.add_samples(samples[:kept])
        for sample in samples[:printed]:
            logger.info(printable(json.dumps(sample, ensure_ascii=False, default=str)))

    # Loaders

    @property
    def steps_per_epoch(self) -> int | None:
        loader = self._prompt_loader()
        return len(loader) * self.args.steps_per_round if isinstance(loader, FixedLoader) else None

    def get_train_dataloader(self) -> Loader:
        sizes = self.train_dataset, self.args.rows_per_step, self.args.gradient_accumulation_steps
        return EpochClock(*sizes, steps=steps) if (steps := self.steps_per_epoch) else Clock(*sizes)

    def _prompt_loader(self) -> Any:
        return self.train_loader(self.args.rows_per_round // self.args.num_generations, 1)

    def evaluation_step(self, examples: list[Example]) -> Step:
        """A batch counts prompts here. Each evaluation uses the same seeds."""
        size = self.args.num_generations_eval or self.args.num_generations
        request = RolloutRequest(examples, size, seed_from(self.args.seed, EVALUATION), self.sampling)
        groups = self._measured(self.roll_out(request))
        return self.finish_step(self.make_round(groups, self.args.per_device_eval_batch_size))

    def evaluate(self, *arguments: Any, **options: Any) -> dict[str, float]:
        try:
            return super().evaluate(*arguments, **options)
        except (GenerationError, RewardError) as error:
            if not self.is_in_train:
                raise
            self.stop(error)
            return defaultdict(lambda: nan)  # no best model, whatever its metric

    def evaluation_loop(self, *arguments: Any, **options: Any) -> Any:
        self.is_evaluating = True
        try:
            return super().evaluation_loop(*arguments, **options)
        finally:
            self.is_evaluating = False

    # The run

    def train(self, *arguments: Any, **options: Any) -> Any:
        try:
            return super().train(*arguments, **options)
        finally:
            self.rollouts.wait()
            self.weights_have_changed()  # `load_best_model_at_end` may have replaced them

    def _report_result(self) -> None:
        super()._report_result()
        if tally := self._loop.tally:
            needs_spread = self.needs_rewards and self.needs_spread
            for warning in tally.warnings(self.rollouts.names, needs_spread, self.compares_prompts):
                self.warn_in_record(warning)

    def end(self) -> None:
        self.rollouts.generator.close()
        super().end()

    def describe_data(self) -> str:
        args, data = self.args, self.train_dataset
        rows = count_rows(len(data)) if hasattr(data, "__len__") else "A stream"
        steps = "1 step" if args.steps_per_round == 1 else f"{args.steps_per_round} steps"
        prompts = args.rows_per_round // args.num_generations
        return f"{rows}. A round has {prompts} x {args.num_generations} completions, and takes {steps}."

    def describe_objective(self) -> dict[str, Any]:
        """Rewards go by their own names, whether the config or the constructor was given them."""
        return super().describe_objective() | {"reward_funcs": self.rollouts.names}

    def data_order(self) -> dict[str, Any]:
        names = ("num_generations", "rows_per_round", "num_iterations")
        return super().data_order() | {name: getattr(self.args, name) for name in names}

    def after_step(self) -> None:
        super().after_step()
        self.weights_have_changed()

    def save_state(self, checkpoint: Path) -> dict[str, Any]:
        if self._loop.round is not None and self.args.should_save:
            torch.save(self._loop.round.to_plain(), checkpoint / ROUND_FILE)
        position = None if self._loop.round is None else self._loop.position
        tally = self._loop.tally and asdict(self._loop.tally)
        loop = {"batches_drawn": self._loop.drawn, "position": position, "tally": tally}
        return super().save_state(checkpoint) | {"loop": loop}

    def before_training(self, checkpoint: Path | None, state: dict[str, Any]) -> None:
        super().before_training(checkpoint, state)
        loop = {} if self.args.ignore_data_skip else state.get("loop", {})
        self._loop = _Loop(loop.get("batches_drawn", 0), position=loop.get("position") or 0)
        if checkpoint:
            tally = state.get("loop", {}).get("tally")
            self._loop.tally = tally and Tally(**tally)
        self.weights_have_changed()
        if checkpoint and loop.get("position") is not None:
            self._loop.round = Step.from_plain(
                torch.load(checkpoint / ROUND_FILE, "cpu", weights_only=True), self.args.device
            )
