"""Measure a model by whole episodes: as an agent, with tools, or in an environment."""

import math
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from itertools import islice
from statistics import fmean
from typing import Any

import numpy as np
import xxhash

from trl_ext.data.examples import Reader
from trl_ext.data.layouts import Row
from trl_ext.data.messages import Message
from trl_ext.data.problems import BadRows, RowError
from trl_ext.data.sources import as_source
from trl_ext.data.system_prompt import with_system_prompt
from trl_ext.environments.lookup import find_agent, find_environment, make_environment
from trl_ext.environments.reasoning_gym import ReasoningGym
from trl_ext.environments.suite import Suite
from trl_ext.errors import InputError, RewardError, logger, printable
from trl_ext.evaluation.cases import Case, judge_reading
from trl_ext.evaluation.config import EpisodeConfig
from trl_ext.evaluation.evaluator import Evaluator
from trl_ext.evaluation.observing import Observer
from trl_ext.evaluation.scoring import OUTSIDE_TRAINING, total
from trl_ext.functions import load_function
from trl_ext.generation.agents.runner import AgentRunner
from trl_ext.generation.episodes import ENVIRONMENT, Episode, EpisodeRunner, Limits, check_tools_are_shown
from trl_ext.generation.interface import Sampling
from trl_ext.generation.local_model import LocalModel
from trl_ext.generation.tools import schema_of
from trl_ext.rewards.calling import Scores
from trl_ext.rewards.texts import content_of
from trl_ext.runs.files import to_json
from trl_ext.runs.trained_rows import TrainedRows
from trl_ext.seeds import seed_from, seeded
from trl_ext.trainers.learner.prompts import AgentReader, PromptReader
from trl_ext.trainers.online.groups import NOT_COLUMNS


class EpisodeEvaluator(Evaluator):
    """Runs episodes as a trainer does. The model and its base get the same tasks and the same seeds."""

    config: EpisodeConfig
    keeps_rows = False  # they depend on code and servers that may have changed

    def __init__(self, base: Any, config: EpisodeConfig) -> None:
        self._agent, self._factory = find_agent(config.agent), find_environment(config.environment_factory)
        self._tools = [load_function(tool) if isinstance(tool, str) else tool for tool in config.tools or ()]
        # Any other environment may make many tasks of one prompt.
        self.prompts_name_tasks = not self._factory or isinstance(self._factory, ReasoningGym)
        self._failures_shown: set[str] = set()
        self._was_called = False
        super().__init__(base, config)

    def held_out_tasks(self) -> list[Row]:
        """Of an environment that brings its own."""
        if not isinstance(suite := self._agent or self._factory, Suite):
            raise InputError("`--dataset_name` is required, as this agent or environment has no tasks of its own.")
        return suite.rows("test")

    def lend_template(self, model: LocalModel, dataset: Any, task: str | None) -> None:
        """Any episode may call tools. A base with other tokens is refused only once one does."""
        if self.base and self.base.model.tokenizer.get_vocab() == model.tokenizer.get_vocab():
            self._lend_template_for_calls(model)

    def read(
        self, dataset: Any, models: list[LocalModel], task: str | None, trained: TrainedRows, system_prompt: str | None
    ) -> tuple[list[Case], int]:
        if any(model.model.config.is_encoder_decoder for model in models):
            raise InputError("Tools, environments and agents need a decoder-only model.")
        source, bad_rows = as_source(dataset, "the data"), BadRows(self.config.skip_bad_rows)
        schemas, options = list(map(schema_of, self._tools)), self.config.chat_template_kwargs or {}
        reader: Reader = PromptReader(
            "prompt", tools=schemas, template_options=options, needs_messages=True, has_environment=bool(self._factory)
        )
        if self._agent:
            reader = AgentReader("prompt")
        left_out: list[str] = []

        def usable() -> Iterator[Case]:
            for row in reader.read(source, bad_rows):
                if self.prompts_name_tasks and row.values in trained:
                    left_out.append(row.where)
                    continue
                try:
                    values = row.values if self._agent else with_system_prompt(row.values, system_prompt)
                    for model in models:
                        prompt = model.tokenizer.decode(list(model.prompt(values, 0, 1).tokens))
                        check_tools_are_shown(prompt, schemas, model.encoder.chat)
                except RowError as error:
                    bad_rows.add(row.where, error)
                else:
                    yield Case(row.where, values, row.columns)

        cases = list(islice(usable(), self.config.max_rows))
        judge_reading(source.name, len(cases), left_out, bad_rows, self.config.skip_bad_rows)
        return cases, len(left_out)

    def measure(self, model: Observer, cases: list[Case], answered: int, kl_base: LocalModel | None) -> list[Any]:
        count = self.config.samples
        rows: list[dict[str, Any]] = [{"row": case.where, "task": _task(case), "base_measures": {}} for case in cases]
        for prefix, observer in self._by_prefix(model).items():
            episodes = self._play(observer.model, cases)
            scores = self._scores(observer.model, episodes)
            for number, row in enumerate(rows):
                own = slice(number * count, (number + 1) * count)
                group, scored = episodes[own], scores[own]
                row.setdefault("prompt", group[0].fields["prompt"])
                row[f"{prefix}answers"] = list(map(_record, group, scored))
                row[f"{prefix}measures"] = self._episode_measures(group) | self._reward_measures(scored)
        return rows

    @property
    def reward_names(self) -> list[str]:
        own = ["agent"] if self._agent else [ENVIRONMENT] if self._factory else []
        return own + super().reward_names

    @property
    def has_pass_level(self) -> bool:
        return bool(self._agent or self._factory) or super().has_pass_level

    def _play(self, model: LocalModel, cases: list[Case]) -> list[Episode]:
        config, episodes = self.config, []
        for case in cases:
            prompt, task = model.prompt(case.values, 0, 1), int(_task(case), 16)
            seeds = (seed_from(config.sampling_seed % 2**63, task, sample) for sample in range(config.samples))
            episodes += [Episode(case.columns | case.values, list(prompt.tokens), it, prompt.media) for it in seeds]
        sampling = Sampling(config.temperature, stop_tokens=model.stop_tokens(is_chat=True))
        with closing(self._runner(model)) as runner, model.generator.serving(model.model, 0), seeded(episodes[0].seed):
            runner.run(episodes, model.generator, sampling)
        self._show_failures(episodes)
        return episodes

    def _runner(self, model: LocalModel) -> EpisodeRunner:
        config, encoder = self.config, model.encoder
        limits = Limits(
            config.max_new_tokens,
            encoder.options.max_length,
            config.max_tool_calling_iterations,
            config.tool_timeout,
            config.max_tool_reply_length,
        )
        if self._agent:
            return AgentRunner(
                encoder,
                limits,
                agent=self._agent,
                timeout=config.agent_timeout,
                failure_reward=config.agent_failure_reward,
                template_options=config.chat_template_kwargs or {},
            )
        return EpisodeRunner(
            encoder, limits, self._tools, partial(make_environment, self._factory) if self._factory else None
        )

    def _show_failures(self, episodes: list[Episode]) -> None:
        failures = [episode.failure for episode in episodes if episode.failure]
        for failure in failures:
            if (kind := failure.summary.partition(":")[0]) not in self._failures_shown:
                self._failures_shown.add(kind)
                logger.warning(f"An agent failed. `episodes_failed` counts these.\n{printable(failure.traceback)}")
        self._was_called |= any(episode.messages for episode in episodes)
        if not self._was_called:
            raise RewardError(f"No agent of the first batch has called the model: {failures[0].summary}")

    def _scores(self, model: LocalModel, episodes: list[Episode]) -> list[Scores]:
        """The episode's own reward comes first, so that it decides what passes."""
        table = np.full((len(episodes), len(self.reward_names)), np.nan)
        if self._agent or self._factory:
            table[:, 0] = np.array([episode.environment_reward for episode in episodes], dtype=float)
        if self.scorer:
            numbers = [number for number, episode in enumerate(episodes) if not episode.failure]
            kept = [episodes[number] for number in numbers]
            names = sorted({name for episode in kept for name in episode.fields} - NOT_COLUMNS)
            table[numbers, -len(self.scorer.rewards.names) :] = self.scorer.rewards(
                [episode.asked or episode.fields["prompt"] for episode in kept],
                [episode.completion for episode in kept],
                [episode.tokens for episode in kept],
                {name: [episode.fields.get(name) for episode in kept] for name in names},
                groups=[number // self.config.samples for number in numbers],
                stop_reasons=[episode.stop_reason for episode in kept],
                prompt_texts=[model.tokenizer.decode(episode.prompt_tokens) for episode in kept],
                **OUTSIDE_TRAINING,
                **({"environments": [episode.environment for episode in kept]} if self._factory else {}),
            )
        return [[None if math.isnan(score) else score for score in row] for row in table.tolist()]

    def _episode_measures(self, group: list[Episode]) -> dict[str, float | None]:
        measures: dict[str, float | None] = {
            "answer_tokens": fmean(len(episode.logps) for episode in group),
            "answers_cut": fmean(episode.stop_reason == "length" for episode in group),
            "turns": fmean(sum(message["role"] == "assistant" for message in episode.messages) for episode in group),
        }
        if self._agent:
            measures["episodes_failed"] = fmean(bool(episode.failure) for episode in group)
        return measures


def _task(case: Case) -> str:
    """Rows with one prompt may hide different tasks in their other columns."""
    return xxhash.xxh3_64_hexdigest(ascii((case.values, case.columns)).encode())


def _record(episode: Episode, scores: Scores) -> dict[str, Any]:
    failure = episode.failure and episode.failure.summary
    return {
        "text": "\n\n".join([*map(_shown, episode.messages), *([f"failed: {failure}"] if failure else [])]),
        "messages": episode.messages,
        "tokens": len(episode.logps),
        "stop_reason": episode.stop_reason,
        "reward": total(scores),
        "failure": failure,
    }


def _shown(message: Message) -> str:
    calls = (to_json(call["function"]) for call in message.get("tool_calls", ()))
    return " ".join(filter(None, [f"{message['role']}:", content_of(message), *calls]))
