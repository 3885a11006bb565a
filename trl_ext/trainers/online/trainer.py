"""The trainer under every online method: it generates from prompts, and scores the completions."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar

from transformers import TrainerCallback, TrainingArguments

from trl_ext.data.encoding import EncodingOptions
from trl_ext.data.examples import Reader
from trl_ext.data.held import HeldData
from trl_ext.data.layouts import Row
from trl_ext.data.messages import say
from trl_ext.data.token_identity import parts_of
from trl_ext.environments.lookup import find_agent, find_environment, gives_reward, make_environment
from trl_ext.environments.suite import Suite
from trl_ext.errors import InputError, RewardError
from trl_ext.functions import load_function
from trl_ext.generation.agents.runner import Agent, AgentRunner
from trl_ext.generation.episodes import EpisodeRunner, Limits, check_tools_are_shown
from trl_ext.generation.interface import GenerationError
from trl_ext.generation.tools import schema_of
from trl_ext.generation.vllm import Demand
from trl_ext.patching import patched
from trl_ext.rewards.reward_set import RewardSet
from trl_ext.sequences import Example
from trl_ext.step.loader import Loader
from trl_ext.trainers.base import BaseTrainer, choose_reference
from trl_ext.trainers.config import given_once, listed
from trl_ext.trainers.learner.policy import Policy
from trl_ext.trainers.learner.prompts import AgentReader, PromptReader
from trl_ext.trainers.learner.sampler import Sampler
from trl_ext.trainers.losses.loss import Loss
from trl_ext.trainers.losses.policy import PolicyLoss
from trl_ext.trainers.online.advantages import Advantages
from trl_ext.trainers.online.groups import Group, GroupScorer
from trl_ext.trainers.online.rounds import Rounds


class OnlineTrainer(BaseTrainer):
    """A method chooses the examples of a round, and makes their loss. By default that is a policy gradient on all.

    The arguments are those of TRL's `GRPOTrainer`, with `ref_model` and `agent`.

    Args:
        agent: Called as `agent(row, base_url, api_key)` for each episode. It runs your agent against the model, which
            is served at that URL, and returns a reward. It may be async.
    """

    task = "prompt"
    keeps_rows_in_memory = True  # rewards read their other columns
    advantages_class: ClassVar[type[Advantages]] = Advantages  # for a `PolicyLoss`
    needs_rewards: ClassVar[bool] = True
    needs_spread: ClassVar[bool] = True  # of rewards, to learn from them
    steps: Rounds

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: TrainingArguments | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        reward_processing_classes: Any = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        quantization_config: Any = None,
        peft_config: Any = None,
        tools: list[Callable[..., Any]] | None = None,
        rollout_func: Callable[[list[Any], Any], dict[str, Any]] | None = None,
        environment_factory: Any = None,
        *,
        ref_model: Any = None,
        agent: Agent | None = None,
        **others: Any,
    ) -> None:
        if isinstance(reward_funcs, TrainingArguments):
            raise InputError("The second argument is `reward_funcs`. Pass the config by name, as `args=`.")
        self.ref_model = choose_reference(ref_model, args)
        self._reward_funcs = listed(getattr(args, "reward_model_name_or_path", None))
        self._reward_funcs += listed(given_once("reward_funcs", reward_funcs, args, "reward_funcs"))
        self.reward_processing_classes = listed(reward_processing_classes)
        self._tools = [_loaded(tool) for tool in listed(given_once("tools", tools, args, "tools"))]
        self._factory = find_environment(
            given_once("environment_factory", environment_factory, args, "environment_factory")
        )
        self._rollout_func = (lambda prompts: rollout_func(prompts, self)) if rollout_func else None
        self._agent = find_agent(given_once("agent", agent, args, "agent"))
        if self._agent and (rollout_func or self._tools or self._factory):
            raise InputError("An `agent` runs its own tools, so leave out `tools`, environments and `rollout_func`.")
        self.holds_out_prompts = not self._factory  # an environment makes many tasks of one prompt
        if train_dataset is None and isinstance(suite := self._agent or self._factory, Suite):
            train_dataset = suite.rows("train")
            if eval_dataset is None and _wants_evaluation_rows(args):
                eval_dataset = suite.rows("test")
        if train_dataset is None and self._factory:
            args = self.config_class.adopt(args) if args else None
            train_dataset = self._rows_for_the_environment(args)
        if (
            self.needs_rewards
            and train_dataset is not None
            and not (self._reward_funcs or self._factory or self._agent)
        ):
            raise InputError(
                "There is no reward. Give `reward_funcs`: a function, a reward model, or a name like gsm8k."
            )
        if rollout_func and (self._tools or self._factory):
            raise InputError("`rollout_func` generates by itself, so leave out `tools` and `environment_factory`.")
        super().__init__(
            model,
            args=args,
            train_dataset=train_dataset,
            eval_dataset=eval_dataset,
            processing_class=processing_class,
            callbacks=callbacks,
            optimizers=optimizers,
            quantization_config=quantization_config,
            peft_config=peft_config,
            **others,
        )

    @property
    def reward_func_names(self) -> list[str]:
        return self.steps.scorer.names

    @property
    def entropy_coef(self) -> float:
        """As it stands now, which `use_adaptive_entropy` changes."""
        return self.loss.bonus.coefficient

    def reader(self) -> Reader:
        return self._reader_with(self.args, self._agent, self._factory, self._tools)

    @classmethod
    def reader_for(cls, args: Any) -> Reader:
        return cls._reader_with(args, args.agent, args.environment_factory, tools=[])

    @classmethod
    def _reader_with(cls, args: Any, agent: Any, environment: Any, tools: list[Callable[..., Any]]) -> Reader:
        if agent:
            return AgentReader(cls.task)
        return PromptReader(
            cls.task,
            tools=[schema_of(tool) for tool in tools],
            template_options=args.chat_template_kwargs or {},
            needs_messages=bool(tools or environment),
            has_environment=bool(environment),
        )

    @classmethod
    def encoding_for(cls, args: Any, model_config: Any) -> EncodingOptions:
        longest = args.longest_sequence(model_config)
        return replace(super().encoding_for(args, model_config), max_length=longest, keep_fields=True)

    def make_loss(self, policy: Policy) -> Loss:
        return PolicyLoss(policy)

    def examples_from(self, groups: list[Group]) -> list[Example]:
        return [Example(episode.sequences, group.example.row) for group in groups for episode in group.episodes]

    def make_steps(self) -> Rounds:
        args = self.args
        if self._agent and isinstance(self.loss, PolicyLoss):  # it must see all of an episode's branches at once
            self.loss.needs = self.loss.needs.coupled_at_least("example")
        sampler = Sampler(self.learner.policy, self._episode_runner(), self._rollout_func)
        self.learner.sampler = self.lifecycle.add(sampler)
        rewards = RewardSet(
            self._reward_funcs,
            args.runtime,
            self.reward_processing_classes or None,
            timeout=args.reward_timeout,
            template_options=args.chat_template_kwargs,
        )
        given = self.reward_processing_classes or rewards.tokenizers
        self.reward_processing_classes = [
            loaded if own is None else own for own, loaded in zip(given, rewards.tokenizers, strict=True)
        ]
        scorer = GroupScorer(self.lifecycle, sampler, rewards)
        if args.dynamic_sampling_reward:
            args.require_one_of("dynamic_sampling_reward", tuple(scorer.names))
        advantages = self.advantages_class(self.loss, scorer) if isinstance(self.loss, PolicyLoss) else None
        sampler.open(self._demand(sampler.runner.limits), args.needs_generator_logps)
        return Rounds(
            self.learner, self.loss, scorer, self.examples_from, advantages, self.needs_rewards, self.needs_spread
        )

    def evaluate(self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval") -> Any:
        try:
            return super().evaluate(eval_dataset, ignore_keys, metric_key_prefix)
        except (GenerationError, RewardError) as error:
            if not self.is_in_train:
                raise
            self.lifecycle.stop(error)
            return defaultdict(lambda: math.nan)  # no best model, whatever its metric

    def evaluation_loop(
        self,
        dataloader: Loader,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: Any = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        """What no episode gave a value for is NaN, since `metric_for_best_model` must find it every time."""
        with patched(self.steps.samples, "held_out_set", metric_key_prefix):
            output = super().evaluation_loop(
                dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
            )
        rewards = [f"rewards/{name}/mean" for name in self.reward_func_names]
        for name in ("loss", *rewards, *["reward"] * bool(rewards)):
            output.metrics.setdefault(f"{metric_key_prefix}_{name}", math.nan)
        return output

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        super().log(logs, start_time)
        self.steps.samples.show()

    def _episode_runner(self) -> EpisodeRunner:
        args, is_interactive = self.args, bool(self._tools or self._factory)
        args.refuse_idle(not is_interactive, "max_tool_calling_iterations", "tool_timeout", "max_tool_reply_length")
        args.refuse_idle(not self._agent, "agent_timeout", "agent_failure_reward")
        if args.forking and (self._factory or self._agent or self._rollout_func):
            raise InputError("`fork_at` cannot copy the state of an environment, an agent or a `rollout_func`.")
        if args.forking and self.model.config.is_encoder_decoder:
            raise InputError("`fork_at` needs a decoder-only model.")
        if args.forking and args.forking.at == "turns" and not self._tools:
            raise InputError("Without `tools` a completion has one turn, so set `fork_at` to tokens.")
        if self._rollout_func and args.stale_steps and not (args.use_vllm and args.vllm_mode == "server"):
            raise InputError("A `rollout_func` can run during the updates only with a vLLM server.")
        if (is_interactive or self._agent) and self.model.config.is_encoder_decoder:
            raise InputError("Tools, environments and agents need a decoder-only model.")
        if schemas := [schema_of(tool) for tool in self._tools]:
            chat = self.encoder.chat
            check_tools_are_shown(chat.renderer({"tools": schemas})([say("user", "")], True), schemas, chat)
        limits = Limits(
            args.max_completion_length,
            None if self.model.config.is_encoder_decoder else self.encoder.options.max_length,
            args.max_tool_calling_iterations,
            args.tool_timeout,
            args.max_tool_reply_length,
        )
        if self._agent:
            return AgentRunner(
                self.encoder,
                limits,
                agent=self._agent,
                timeout=args.agent_timeout,
                failure_reward=args.agent_failure_reward,
                template_options=args.chat_template_kwargs or {},
            )
        return EpisodeRunner(self.encoder, limits, self._tools, self._make_environment if self._factory else None)

    def _make_environment(self, row: Row) -> Any:
        environment = make_environment(self._factory, row)
        if self.needs_rewards and not (self._reward_funcs or gives_reward(environment)):
            raise InputError(
                f"There is no reward, as `{type(environment).__name__}` has no `get_reward` or `step`. "
                "Add one of them, or give `reward_funcs`."
            )
        return environment

    def _demand(self, limits: Limits) -> Demand:
        """What a vLLM must have room for."""
        args, data = self.args, self.training_data
        in_evaluation = args.per_device_eval_batch_size * (args.num_generations_eval or args.num_generations)
        sequences = max(math.ceil(args.rows_per_round / args.world_size), in_evaluation)
        parts = [part for rows in (data.train, *data.eval_sets) if rows is not None for part in parts_of(rows)]
        # A stream's prompts are yet to come, an environment adds to them, and other code may make its own.
        may_grow = self._factory or self._rollout_func or self._agent
        are_known = all(isinstance(part, HeldData) for part in parts) and not may_grow
        longest = max((len(row.sequences[0]) for part in parts for row in part), default=0) if are_known else 0
        return Demand(sequences, longest + limits.tokens if longest else args.max_length, limits.context)

    def _rows_for_the_environment(self, args: Any) -> list[Row] | None:
        """A round of rows with no prompt, which `reset` is to give."""
        if args is None or args.max_steps < 0:
            if not self.needs_train_dataset:  # the user may own the loop
                return None
            raise InputError("With no `train_dataset` the environment makes the prompts, so set `max_steps`.")
        if isinstance(self._factory, dict):
            raise InputError("Several environments need a `train_dataset` whose column `environment` names them.")
        args.require("eval_split", not args.eval_split, "left out without a `train_dataset`")
        return [{"prompt": [say("user", "")]} for _ in range(args.prompts_per_round)]


def _wants_evaluation_rows(args: TrainingArguments | None) -> bool:
    return args is not None and (args.do_eval or args.eval_on_start) and not getattr(args, "eval_split", None)


def _loaded(function: Any) -> Any:
    return load_function(function) if isinstance(function, str) else function
