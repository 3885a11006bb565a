"""A trainer that generates from prompts and scores the completions."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any, ClassVar

from transformers import TrainerCallback, TrainingArguments

from trl_ext.data.encoding import EncodingOptions
from trl_ext.data.examples import Reader
from trl_ext.data.held import HeldData
from trl_ext.data.layouts import Row
from trl_ext.data.messages import say
from trl_ext.data.mixing import MixedData
from trl_ext.data.sources import Source
from trl_ext.errors import InputError, did_you_mean
from trl_ext.functions import load_function
from trl_ext.generation.episodes import EpisodeRunner, Limits, check_tools_are_shown
from trl_ext.generation.interface import Generator, Sampling
from trl_ext.generation.tools import schema_of
from trl_ext.generation.vllm import Demand, open_vllm
from trl_ext.models.loading import stop_tokens
from trl_ext.rewards.reward_set import RewardSet
from trl_ext.trainers.base import BaseTrainer
from trl_ext.trainers.config import given_once, listed
from trl_ext.trainers.online.prompts import PromptReader
from trl_ext.trainers.online.rollouts import Rollouts


class SamplingTrainer(BaseTrainer):
    """The arguments are those of TRL's `GRPOTrainer`. Others, such as `ref_model`, go by name."""

    task = "prompt"
    needs_rewards: ClassVar[bool] = True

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
        **others: Any,
    ) -> None:
        if isinstance(reward_funcs, TrainingArguments):
            raise InputError("The second argument is `reward_funcs`. Pass the config by name, as `args=`.")
        self._reward_funcs = listed(getattr(args, "reward_model_name_or_path", None))
        self._reward_funcs += listed(given_once("reward_funcs", reward_funcs, args, "reward_funcs"))
        self._reward_tokenizers = listed(reward_processing_classes) or None
        self._tools = [_loaded(tool) for tool in listed(given_once("tools", tools, args, "tools"))]
        self._factory = _loaded(given_once("environment_factory", environment_factory, args, "environment_factory"))
        self._rollout_func = (lambda prompts: rollout_func(prompts, self)) if rollout_func else None
        if self.needs_rewards and train_dataset is not None and not (self._reward_funcs or self._factory):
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

    def setup(self) -> None:
        super().setup()
        args, is_interactive = self.args, bool(self._tools or self._factory)
        args.refuse_idle(not is_interactive, "max_tool_calling_iterations", "tool_timeout", "max_tool_reply_length")
        if is_interactive and self.model.config.is_encoder_decoder:
            raise InputError("Tools and environments need a decoder-only model.")
        if schemas := [schema_of(tool) for tool in self._tools]:
            check_tools_are_shown(self.encoder.chat.renderer({"tools": schemas})([say("user", "")], True), schemas)
        limits = Limits(
            args.max_completion_length,
            None if self.model.config.is_encoder_decoder else self.encoder.options.max_length,
            args.max_tool_calling_iterations,
            args.tool_timeout,
            args.max_tool_reply_length,
        )
        self._weights_version = 0
        self.rollouts = Rollouts(
            args,
            EpisodeRunner(self.encoder, limits, self._tools, self._make_environment if self._factory else None),
            self._open_generator(limits),
            self._serving,
            RewardSet(
                self._reward_funcs,
                args.runtime,
                self._reward_tokenizers,
                timeout=args.reward_timeout,
                template_options=args.chat_template_kwargs,
            ),
            self._rollout_func,
        )
        if args.dynamic_sampling_reward:
            args.require_one_of("dynamic_sampling_reward", tuple(self.rollouts.names))

    @property
    def sampling(self) -> Sampling:
        args = self.args
        filters = args.top_p, args.top_k or 0, args.min_p or 0.0, args.repetition_penalty
        banned = self.encoder.media.placeholders if self.encoder.media else ()
        return Sampling(args.temperature, *filters, stop_tokens(self.model), tuple(args.stop_strings or ()), banned)

    @property
    def needs_generators_logps(self) -> bool:
        return False

    def sampling_model(self) -> AbstractContextManager[Any]:
        return nullcontext(self.model)

    def weights_have_changed(self) -> None:
        self._weights_version += 1

    def reader(self) -> Reader:
        return PromptReader(
            self.task,
            tools=[schema_of(tool) for tool in self._tools],
            template_options=self.args.chat_template_kwargs or {},
            needs_messages=bool(self._tools or self._factory),
        )

    def encoding_options(self) -> EncodingOptions:
        context = getattr(self.model.config.get_text_config(decoder=True), "max_position_embeddings", None)
        return replace(super().encoding_options(), max_length=self.args.max_length or context, keep_fields=True)

    def prepare_source(self, source: Source, is_training: bool) -> Any:
        if source.is_stream:
            return super().prepare_source(source, is_training)
        return HeldData(source, self.reader(), self.encoder, self.args.skip_bad_rows)

    def _open_generator(self, limits: Limits) -> Generator:
        args, tokenizer = self.args, self.encoder.tokenizer
        if not args.use_vllm:
            return self.local_generator(args.max_generation_rows)
        needs_logps, demand = self.needs_generators_logps, self._demand(limits)
        return open_vllm(
            args,
            args.runtime,
            self.model,
            tokenizer,
            self.sampling,
            needs_logps,
            demand,
            self.encoder.media,
            output_dir=args.output_dir,
            seed=args.seed,
        )

    def _demand(self, limits: Limits) -> Demand:
        args = self.args
        evaluated = self.eval_dataset.values() if isinstance(self.eval_dataset, dict) else [self.eval_dataset]
        in_evaluation = args.per_device_eval_batch_size * (args.num_generations_eval or args.num_generations)
        sequences = max(math.ceil(args.rows_per_round / args.world_size), in_evaluation)
        parts = [part for data in (self.train_dataset, *evaluated) if data is not None for part in _parts_of(data)]
        # A stream's prompts are yet to come, an environment adds to them, and a `rollout_func` may make its own.
        are_known = all(isinstance(part, HeldData) for part in parts) and not (self._factory or self._rollout_func)
        longest = max((len(row.sequences[0]) for part in parts for row in part), default=0) if are_known else 0
        return Demand(sequences, longest + limits.tokens if longest else args.max_length, limits.context)

    @contextmanager
    def _serving(self) -> Iterator[None]:
        with self.sampling_model() as model, self.rollouts.generator.serving(model, self._weights_version):
            yield

    def _make_environment(self, row: Row) -> Any:
        """As in TRL, a dict of factories is looked up by the row's `environment`."""
        if not isinstance(self._factory, dict):
            return self._factory()
        if (name := row.get("environment")) not in self._factory:
            raise InputError(
                f"A row has the `environment` {name!r}, which has no factory.{did_you_mean(str(name), self._factory)}"
            )
        return self._factory[name]()


def _parts_of(data: Any) -> list[Any]:
    return list(data.parts.values()) if isinstance(data, MixedData) else [data]


def _loaded(function: Any) -> Any:
    return load_function(function) if isinstance(function, str) else function
