"""A model with its optimiser, for a training loop of your own. The trainers take their steps through it too."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from math import ceil
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from transformers import TrainerCallback, TrainingArguments

from trl_ext.data.encoding import Encoder
from trl_ext.data.examples import Reader
from trl_ext.engine import Scores
from trl_ext.engine.sharding import reshard
from trl_ext.errors import InputError, logger
from trl_ext.generation.episodes import EpisodeRunner, Limits
from trl_ext.generation.vllm import Demand
from trl_ext.seeds import seed_from
from trl_ext.sequences import Example, batched
from trl_ext.step.batch import Batch, Step
from trl_ext.step.finite import name_suspects, withhold_unless_finite
from trl_ext.step.runner import Coupling, LossShare
from trl_ext.trainers.learner import own_loss
from trl_ext.trainers.learner.config import LearnerConfig
from trl_ext.trainers.learner.inputs import Inputs, values_at_each_token
from trl_ext.trainers.learner.needs import COUPLINGS, Needs
from trl_ext.trainers.learner.own_loop import OwnLoop
from trl_ext.trainers.learner.policy import Policy
from trl_ext.trainers.learner.prompts import prompt_of
from trl_ext.trainers.learner.reference import ReferenceScorer
from trl_ext.trainers.learner.rollout import Rollout
from trl_ext.trainers.learner.sampler import TRAINING, RolloutRequest, Sampler
from trl_ext.trainers.model_loader import ModelLoader
from trl_ext.trainers.precision import optimiser_class
from trl_ext.trainers.run.data import DataSpec, TrainingData, encoding_for
from trl_ext.trainers.run.trainer import RunTrainer

LOGGED_NAMES = {"loss", "entropy", "grad_norm", "learning_rate", "step", "epoch", "num_tokens", "skipped_steps"}


class Evaluated(NamedTuple):
    """A loss's value on some examples, and their scores. Neither has a gradient."""

    loss: Tensor
    batch: Batch


class LearnerTrainer(RunTrainer):
    """Lends a `Learner` the optimisers, back ends, loggers and checkpoints of `Trainer`, without its loop."""

    config_class = LearnerConfig
    needs_train_dataset = False


class Learner:
    """Samples, scores and trains. With several processes, all call each method together with the same arguments.

    Args:
        model: A name, a folder or a loaded model.
        args: A `LearnerConfig`.
        reference: `True` keeps the model's first weights to compare with. A name or a model is used in their place.
    """

    sampler: Sampler | None = None
    reference: ReferenceScorer | None = None

    def __init__(
        self,
        model: Any,
        args: TrainingArguments | None = None,
        processing_class: Any = None,
        reference: Any = False,
        peft_config: Any = None,
        quantization_config: Any = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
    ) -> None:
        config: LearnerConfig = LearnerTrainer.checked_config(args, model, None, None)
        optimiser = optimiser_class(config, optimizers[0], None)
        loader = ModelLoader(config, model, quantization_config, peft_config, is_scalar=False, optimiser=optimiser)
        loaded, processing_class = loader.load_policy(processing_class)
        longest = config.longest_sequence(loaded.config)
        encoding = replace(encoding_for(loaded.config, config), max_length=longest, keep_fields=True)
        encoder = Encoder(processing_class, encoding)
        data = TrainingData(config, DataSpec(lambda: Reader("sft"), encoder), loaded, model)
        host = LearnerTrainer(loaded, data, callbacks, processing_class=processing_class, optimizers=optimizers)
        host.name_in_record = type(self).__name__
        self._set_up(Policy(host.lifecycle, loader))
        limits = Limits(config.max_completion_length, None if loaded.config.is_encoder_decoder else longest)
        self.sampler = self.run.add(Sampler(self.policy, EpisodeRunner(encoder, limits)))
        self.policy.finish_loading()
        if reference is not False and reference is not None:
            given = None if reference is True else reference
            self.reference = self.run.add(ReferenceScorer(self.policy, given, Needs()))

    @classmethod
    def around(cls, policy: Policy) -> Self:
        """For a trainer, which has loaded the model itself, and adds any sampler and reference."""
        learner = cls.__new__(cls)
        learner._set_up(policy)
        return learner

    def _set_up(self, policy: Policy) -> None:
        self.policy, self.run, self.args = policy, policy.run, policy.run.args
        self.processing_class = self.run.trainer.processing_class
        self.loop = OwnLoop(self.run)
        template_options = getattr(self.args, "chat_template_kwargs", None) or {}
        self._inputs = Inputs(self.run.data, self.processing_class, template_options)
        self._waiting: list[Evaluated] = []  # the calls whose gradient has yet to be applied
        self._router_shares = 0.0  # of those calls
        self._is_in_backward = self._has_stray_gradient = False

    @property
    def model(self) -> Any:
        self.loop.begin_if_resumed()
        return self.policy.model

    @property
    def global_step(self) -> int:
        """How many optimiser steps have been taken, with those of a checkpoint that was loaded."""
        self.loop.begin_if_resumed()
        return self.run.step

    # A loop of your own

    def encode(self, rows: Any, task: str | None = None) -> list[Example]:
        """Tokenise a data set or a list of rows, in any layout that the trainers read.

        Args:
            task: Such as `sft`, `preference` or `prompt`. `None` goes by the columns.
        """
        return self._inputs.encode(rows, task)

    def sample(self, prompts: Sequence[Any], n: int = 1, temperature: float | None = None) -> list[list[Rollout]]:
        """`n` completions for each prompt, which is a text, messages, token ids, a row or an `Example`.

        Args:
            temperature: In place of the config's. 0 is greedy.
        """
        sampler = self.sampler
        if sampler is None:
            raise InputError("This trainer does not generate. Make a `Learner` of its model to sample from it.")
        if n < 1 or (temperature or 0) < 0:
            raise InputError("`n` must be positive, and `temperature` zero or more.")
        examples, limits = self._inputs.prompts(prompts), sampler.runner.limits
        if limits.context and max(len(prompt_of(example)) for example in examples) >= limits.context:
            raise InputError("A prompt fills the model's context, or `max_length`. Shorten it.")
        self._begin_with(examples)
        if not sampler.is_open:
            sequences = ceil(len(examples) * n / self.args.world_size)
            sampler.open(Demand(sequences, self.args.max_length, limits.context), needs_logps=False)
        sampling = sampler.sampling if temperature is None else replace(sampler.sampling, temperature=temperature)
        request = RolloutRequest(examples, n, seed_from(self.args.seed, TRAINING, sampler.calls), sampling)
        rollouts = sampler.gather(sampler.start(request))
        sampler.calls += 1
        return list(batched(rollouts, n))

    def score(self, examples: Sequence[Any], reference: bool = False, temperature: float = 1.0) -> Scores:
        """Log-probabilities and entropies without a gradient, of the model or else of its `reference`."""
        step, batch_size = Step(self._inputs.examples(examples)), self.args.per_device_eval_batch_size
        needs = self._needs("example", reference, temperature)
        self._begin_with(step.examples)
        if reference and self.reference:
            return self.reference.score(step, needs, batch_size, stats=True)
        return self.policy.score(step, replace(needs, entropy_gradient=False), batch_size, stats=True)

    def forward_backward(
        self,
        examples: Sequence[Any],
        loss: LossShare,
        per_token: Mapping[str, Any] | None = None,
        per_sequence: Mapping[str, Any] | None = None,
        reference: bool = False,
        coupling: Coupling = "step",
        temperature: float = 1.0,
        router_share: float = 1.0,
    ) -> Evaluated:
        """Add the gradient of `loss` to what `step` will apply. If this fails, the step's whole gradient is dropped.

        Args:
            examples: Each is a row, messages, token ids, a `Rollout`, a `TokenSequence`, or an `Example`.
            loss: From a `Batch` to one number.
            per_token: Constants of the loss, with a value for each scored token. It finds them in `batch.per_token`.
            per_sequence: The same with one value for each sequence, which is repeated at its tokens.
            reference: Put the reference's log-probabilities into `batch.reference`.
            coupling: What the loss must see at once. With `step` it gets all the examples, which takes a second
                forward pass. With `example` or `sequence` it gets them in parts, whose losses are added up.
            router_share: For a mixture of experts, this call's share of the step's load-balancing loss.
        """
        with self.adding_gradient():
            needs = replace(self._needs(coupling, reference, temperature), router_share=router_share)
            self._count_router_share(router_share)
            step = Step(self._inputs.examples(examples))
            step.per_token = values_at_each_token(step, per_token or {}, per_sequence or {}, self.args.device)
            self._begin_with(step.examples)
            self.loop.begin_step()
            if reference and self.reference:
                batch_size = self.args.per_device_train_batch_size
                step.per_token["reference"] = self.reference.score(step, needs, batch_size).logps
            with torch.enable_grad():
                result = self.backward(step, needs, own_loss.checked(loss), ends_step=False)
                own_loss.check_reads_scores_alone(loss, result.batch)
                own_loss.check_adds_up(loss, result.batch, coupling)
        self._waiting.append(result)
        return result

    def step(self, metrics: Mapping[str, Any] | None = None, learning_rate: float | None = None) -> dict[str, float]:
        """Take an optimiser step, and return the line that is logged for it.

        Args:
            metrics: Your own values for that line. Of a list or tensor, the mean is logged.
            learning_rate: For this step, in place of the schedule's.
        """
        if not self._waiting:
            raise InputError("There is no gradient to apply. Call `forward_backward` first.")
        if learning_rate is not None and not learning_rate >= 0:
            raise InputError(f"`learning_rate` must be zero or more, not {learning_rate!r}.")
        if taken := sorted(LOGGED_NAMES & set(metrics or ())):
            raise InputError(f"Each step logs `{taken[0]}` itself. Give your metric another name.")
        own = {name: torch.as_tensor(value).cpu() for name, value in (metrics or {}).items()}
        results, self._waiting, self._router_shares = self._waiting, [], 0.0
        reshard(self.policy.model)  # `score` leaves FSDP's weights gathered, and those copies would miss the update
        if self.run.trainer.is_deepspeed_enabled:  # it steps only inside a backward pass, so it gets an empty one
            with self.loop.at_rate(learning_rate):
                self.policy.backward(Step([]), Needs(), lambda batch: batch.scores.logps.sum())
        self.policy.runner.accumulated = 0
        for result in results:
            self._note_as_trained(result.batch.step)
        loss = torch.stack([result.loss for result in results]).sum()
        if self.keep_if_finite(loss, [result.batch for result in results]):
            entropies = torch.cat([result.batch.scores.entropies for result in results])
            self.run.metrics.add({"loss": loss, "entropy": entropies})
        if own:
            self.run.metrics.add(own)
        return self.loop.end_step(loss, learning_rate)

    def save(self) -> Path:
        """Write a checkpoint of this step, with all that `load` needs to go on exactly, and return its folder."""
        if self._waiting:
            raise InputError("A checkpoint holds no gradient. Call `step` before `save`.")
        return self.loop.save()

    def load(self, checkpoint: str | Path | bool = True) -> None:
        """Go on from a checkpoint, by default the last one in `output_dir`."""
        if self.loop.has_begun:
            raise InputError("`load` must come before any sampling, scoring or training. Make a new `Learner` for it.")
        self.loop.begin(checkpoint)

    def save_model(self, output_dir: str | Path | None = None) -> None:
        """Write the model or its adapter, for `from_pretrained` and for the `trl-ext` commands."""
        self.loop.begin_if_resumed()
        if self.run.trainer.is_deepspeed_enabled and not self.run.step:  # only its engine can gather the weights
            self.loop.begin()
        self.run.trainer.save_model(output_dir and str(output_dir))
        self.policy.accelerator.wait_for_everyone()  # a process that exits while the first is saving can abort it

    def close(self, error: BaseException | None = None) -> None:
        """End the run's record, and free its folder and any vLLM. The model can still be scored and saved."""
        try:
            if self._waiting and error is None:
                self.run.warn("The last gradient was never applied, as no `step` followed `forward_backward`.")
            self._waiting = []
            self.loop.close(error)
        finally:
            if self.sampler:
                self.sampler.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self.close(error)

    # What a loop of your own and the trainers share

    @contextmanager
    def adding_gradient(self) -> Iterator[None]:
        """The context for a backward pass outside `train`. A failure in it drops the step's whole gradient."""
        if self._has_stray_gradient:
            raise InputError("DeepSpeed holds part of a gradient that has failed. Resume from a checkpoint.")
        self._is_in_backward = False
        try:
            yield
        except BaseException:
            if self._waiting or self._is_in_backward:
                self._has_stray_gradient = self.run.trainer.is_deepspeed_enabled
                reshard(self.policy.model)  # the gradients are on the shards
                self.policy.wrapped.zero_grad()
                self.policy.runner.accumulated = 0
            self._waiting, self._router_shares = [], 0.0
            raise

    def backward(self, step: Step, needs: Needs, loss: LossShare, ends_step: bool = True) -> Evaluated:
        """Add the gradient of a step's loss to the model's."""
        self._is_in_backward = True
        batch = step.batch(self.policy.backward(step, needs, loss, ends_step))
        return self.evaluate(batch, loss, needs.router_share)

    @torch.no_grad()
    def evaluate(self, batch: Batch, loss: LossShare, router_share: float = 1.0) -> Evaluated:
        """The loss on a whole step, with the router's loss of a mixture of experts."""
        if not batch.examples:
            return Evaluated(torch.zeros((), device=self.args.device), batch)
        value, router_loss = loss(batch), batch.scores.router_loss
        if router_loss is not None:
            value = value + router_share * self.policy.router_weight * router_loss
        return Evaluated(value.to(self.args.device), batch)

    def keep_if_finite(self, loss: Tensor, batches: list[Batch]) -> bool:
        """Drop the step's gradient unless it and the loss are finite. Returns whether they are."""
        metrics = self.run.metrics
        if withhold_unless_finite(self.policy.wrapped, self.policy.accelerator, loss):
            metrics.skipped_in_a_row = 0
            return True
        metrics.counts["skipped_steps"] += 1
        metrics.skipped_in_a_row += 1
        suspects = " ".join(name_suspects(batch.step, batch.scores) for batch in batches)
        logger.warning(f"Skipped step {self.run.step + 1}, whose loss or gradient is not finite. {suspects}")
        if metrics.skipped_in_a_row >= self.args.max_skipped_steps:
            advice = "Check those rows, use bf16 or float32 for fp16, or train the checkpoint anew at a lower rate."
            self.run.stop(FloatingPointError(f"{metrics.skipped_in_a_row} steps in a row were not finite. {advice}"))
        return False

    def _needs(self, coupling: Coupling, reference: bool, temperature: float) -> Needs:
        if coupling not in COUPLINGS:
            raise InputError(f"`coupling` must be one of {', '.join(COUPLINGS)}, not {coupling!r}.")
        if not temperature > 0:
            raise InputError(f"`temperature` must be positive, not {temperature!r}.")
        if reference and self.reference is None:
            raise InputError("There is no reference. Make the `Learner` with `reference=True`.")
        # Nothing tells whether a function of the user's reads the entropies, so they always have their gradient.
        return Needs(coupling, reference, entropy_gradient=True, temperature=temperature)

    def _begin_with(self, examples: list[Example]) -> None:
        if self.run.data.train is None:  # a trainer with data of its own may yet be told to `train`
            self.loop.begin()
        self.run.data.check_same_rows(examples)

    def _note_as_trained(self, step: Step) -> None:
        self.run.count_tokens(step.sequences, (example.source for example in step.examples))
        rows = self.run.data.trained_rows
        for example in step.examples:
            if any((example.fields or {}).get(name) for name in ("prompt", "messages", "text", "chosen")):
                rows.add(example.fields or {})
            else:
                rows.has_gaps = True  # token ids do not say which row they came from

    def _count_router_share(self, share: float) -> None:
        self._router_shares += share
        if self.policy.router_weight and not (share > 0 and self._router_shares < 1.001):
            raise InputError(
                "Each `forward_backward` adds the router's load-balancing loss, and a step must have it once. "
                "Give each of a step's N calls `router_share=1 / N`, or set `router_aux_loss_coef` to 0."
            )
