"""Run a step's packs, with the same collectives on every process whatever rows it holds."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from math import ceil
from typing import Any, Literal

import torch
from accelerate import DistributedType
from accelerate.utils.memory import clear_device_cache, should_reduce_batch_size
from torch import Tensor

from trl_ext.engine import Engine, Plan, Request, Scores
from trl_ext.engine.engine import in_eval_mode
from trl_ext.engine.packs import Pack
from trl_ext.engine.recompute import Room
from trl_ext.engine.request import LOGPS_ALONE
from trl_ext.engine.scores import COLUMNS
from trl_ext.engine.sharding import is_fully_sharded
from trl_ext.errors import InputError, logger
from trl_ext.sequences import TokenSequence
from trl_ext.step.batch import Batch, Step
from trl_ext.step.half.gradients import added_without_bias
from trl_ext.step.recomputing import Recomputing

# What a loss must see at once, from the least to the most.
Coupling = Literal["sequence", "example", "step"]
LossShare = Callable[[Batch], Tensor]

FILLER = TokenSequence.of([0, 0], [False, True])
AFTER_RUNNING_OUT = 0.7  # of the largest pack, the next budget


@dataclass(frozen=True)
class PassOptions:
    """How one pass over a step is packed, and what it computes."""

    batch_size: int  # the most examples in a pack, on average
    coupling: Coupling = "example"
    request: Request = LOGPS_ALONE
    router_weight: float = 0.0

    def with_stats(self) -> "PassOptions":
        return replace(self, request=replace(self.request, stats=True))


@dataclass
class StepRunner:
    engine: Engine
    accelerator: Any
    budget: int | None = None
    may_lower_budget: bool = False  # and repeat a step that runs out of memory
    recomputing: Recomputing = field(default_factory=Recomputing)
    imbalance: float = 1.0  # of the last step
    accumulated: int = 0  # micro-steps of earlier calls whose gradients wait in the model for the optimiser

    def plan(self, step: Step, options: PassOptions) -> Plan:
        if not step.examples:  # an online round may yield none, and back ends still expect a backward pass
            return Plan([[[] for _ in range(self.accelerator.num_processes)]], True, 0, peaks=[(0, 0)])
        groups = [[index] for index in range(len(step.sequences))] if options.coupling == "sequence" else step.groups
        return self.engine.plan(
            step.sequences,
            groups,
            min_packs=ceil(len(step.examples) / options.batch_size),
            budget=self.budget,
            processes=self.accelerator.num_processes,
        )

    def score(self, step: Step, options: PassOptions) -> Scores:
        """The scores of the whole step, on every process, without gradients."""
        with self.engine.active(), in_eval_mode(self.engine.wrapped):
            return self._within_memory(step, options, lambda plan: self._score_all(step, options, plan), trains=False)

    def backward(self, step: Step, options: PassOptions, loss: LossShare, ends_step: bool = True) -> Scores:
        """Add the gradient of the step's loss to the model's, and return the whole step's scores.

        Args:
            loss: Gives a batch's share of the step's loss, so that the shares add up.
            ends_step: False if more calls may follow before the optimiser steps.
        """
        self.recomputing.begin()
        with self.engine.active():
            run = partial(self._backward, step, options, loss, ends_step)
            return self._within_memory(step, options, run, trains=True)

    def _within_memory(self, step: Step, options: PassOptions, run: Callable[[Plan], Scores], trains: bool) -> Scores:
        # Repeating a backward pass begins with clearing the gradients, which would lose those of earlier calls.
        may_repeat = not (self.engine.is_wrapped or (trains and self.accumulated))
        while True:
            plan = self.plan(step, options)
            try:
                return run(plan)
            except (RuntimeError, MemoryError) as error:
                if not _is_lack_of_memory(error):
                    raise
                if not (may_repeat and (self.recomputing.spare or (self.may_lower_budget and plan.largest))):
                    raise InputError(_out_of_memory(step, plan, self.recomputing.spare > 0)) from error
            # Out here, the error no longer holds the pack's tensors.
            if self.recomputing.spare:
                self.recomputing.spare = 0
                logger.warning("Out of memory. Repeating the step with every layer checkpointed.")
            else:
                self.budget = max(1, int(AFTER_RUNNING_OUT * plan.largest))
                logger.warning(f"Out of memory. Repeating the step with `max_tokens_per_pack={self.budget}`.")
            if trains:
                self.engine.model.zero_grad()
            clear_device_cache(garbage_collection=True)

    def _backward(self, step: Step, options: PassOptions, loss: LossShare, ends_step: bool, plan: Plan) -> Scores:
        self.imbalance = plan.imbalance
        if (plan.groups_are_whole and options.coupling != "step") or not step.examples:
            parts = self._backward_all(
                step, options.with_stats(), plan, lambda pack, scores: loss(step.batch(scores, pack)), ends_step
            )
            return self._gather(step, options, plan, parts)
        # No pack holds all that the loss needs. Score first, then replay with the same random state.
        device = self.engine.device
        with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            whole = self._score_all(step, options.with_stats(), plan)
        table = whole.table.clone().requires_grad_()
        (gradients,) = torch.autograd.grad(_spoilt_unless_finite(loss(step.batch(Scores(table, whole.lengths)))), table)
        self._backward_all(
            step, options, plan, lambda pack, scores: (scores.table * step.pick(gradients, pack)).sum(), ends_step
        )
        return whole

    def _score_all(self, step: Step, options: PassOptions, plan: Plan) -> Scores:
        with torch.no_grad(), self.engine.keeping_casts():
            parts = [self._forward(step, options, packs_by_rank) for packs_by_rank in plan.micro_steps]
            return self._gather(step, options, plan, parts)

    def _backward_all(
        self, step: Step, options: PassOptions, plan: Plan, share: Callable[[Pack, Scores], Tensor], ends_step: bool
    ) -> list[tuple[Pack, Scores]]:
        accelerator, parts = self.accelerator, []
        is_deepspeed = accelerator.distributed_type == DistributedType.DEEPSPEED
        # Held back, a sharded model's gradients would be whole on every process.
        syncs_each_pack = is_deepspeed or is_fully_sharded(self.engine.model)
        with self.engine.keeping_casts():
            for number, packs_by_rank in enumerate(plan.micro_steps, 1):
                is_last = number == len(plan.micro_steps)
                # DeepSpeed steps the optimiser inside `backward` whenever this is set.
                accelerator.sync_gradients = is_last and (ends_step or not is_deepspeed)
                with (
                    nullcontext() if is_last or syncs_each_pack else accelerator.no_sync(self.engine.wrapped),
                    nullcontext() if is_deepspeed else added_without_bias(self.engine.model, self.accumulated + number),
                ):
                    room = self.recomputing.room_for(*plan.peaks[number - 1])
                    pack, scores = self._forward(step, options, packs_by_rank, room)
                    loss = share(pack, scores) if pack else 0 * scores.table.sum()
                    if scores.router_loss is not None:
                        loss = loss + scores.router_loss * (options.router_weight / _count_packs(plan) if pack else 0)
                    # Back ends average over processes, and shares must be summed.
                    scaling = {"scale_wrt_gas": False} if is_deepspeed else {}
                    accelerator.backward(_spoilt_unless_finite(loss) * accelerator.num_processes, **scaling)
                parts.append((pack, scores.detach()))
        self.accumulated = 0 if ends_step else self.accumulated + len(plan.micro_steps)
        return parts

    def _forward(
        self, step: Step, options: PassOptions, packs_by_rank: list[Pack], room: Room | int = 0
    ) -> tuple[Pack, Scores]:
        pack = sorted(packs_by_rank[self.accelerator.process_index])
        sequences = [step.sequences[index] for index in pack] or [FILLER]
        fillers, most_fillers = self._media_fillers(step, packs_by_rank, sequences)
        most_scored = max(sum(step.lengths[index] for index in rank_pack) for rank_pack in packs_by_rank)
        request = replace(options.request, router_loss=options.router_weight != 0, spare_bytes=room)
        scores = self.engine.score(sequences + fillers, request, most_scored=most_scored + most_fillers)
        if fillers:
            scores = Scores(scores.table[: -len(fillers)], scores.lengths[: -len(fillers)], scores.router_loss)
        return pack, scores

    def _media_fillers(
        self, step: Step, packs_by_rank: list[Pack], own: list[TokenSequence]
    ) -> tuple[list[TokenSequence], int]:
        """An encoder that one process runs in a micro-step, all must. Also returns how many encoders that is."""
        if (media := self.engine.media) is None:
            return [], 0
        in_micro_step = _kinds_in([step.sequences[number] for rank_pack in packs_by_rank for number in rank_pack])
        return [media.probe(kind) for kind in sorted(in_micro_step - _kinds_in(own))], len(in_micro_step)

    def _gather(self, step: Step, options: PassOptions, plan: Plan, parts: list[tuple[Pack, Scores]]) -> Scores:
        table = torch.zeros(step.num_scored + 1, COLUMNS, device=self.engine.device)  # the last row: the router loss
        if own := [(pack, scores) for pack, scores in parts if pack]:
            places = step.layout(table.device).places([number for pack, _ in own for number in pack])
            table.index_copy_(0, places, torch.cat([scores.table for _, scores in own]).to(table))
        for _, scores in own:
            if scores.router_loss is not None:
                table[-1] += scores.router_loss / _count_packs(plan)
        table = self.accelerator.reduce(table, "sum")
        return Scores(table[:-1], step.lengths, table[-1, 0] if options.router_weight else None)


def _is_lack_of_memory(error: Exception) -> bool:
    is_on_windows = "DefaultCPUAllocator: not enough memory" in str(error)
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or is_on_windows or should_reduce_batch_size(error)


def _kinds_in(sequences: list[TokenSequence]) -> set[str]:
    with_media = [sequence for sequence in sequences if sequence.media]
    return {
        attachment.item.kind
        for sequence in with_media
        for attachment in sequence.media_in(0, sequence.scored_positions[-1])
    }


def _count_packs(plan: Plan) -> int:
    return sum(bool(pack) for packs_by_rank in plan.micro_steps for pack in packs_by_rank)


def _spoilt_unless_finite(loss: Tensor) -> Tensor:
    """Such a loss gets a gradient of NaN, so that every back end's check of the gradient covers the loss too."""
    return loss * (1 + 0 * loss.detach())


def _out_of_memory(step: Step, plan: Plan, keeps_activations: bool) -> str:
    if keeps_activations:
        return "Out of memory. Set `activation_checkpointing` to recompute every layer, or lower `max_tokens_per_pack`."
    if plan.largest:
        return f"Out of memory, with packs of up to {plan.largest:,} tokens. Set `max_tokens_per_pack` below that."
    return (
        f"Out of memory, with one sequence at a time of up to {max(map(len, step.sequences), default=0):,} tokens. "
        "Lower `max_length`, or use activation checkpointing, an adapter or sharding."
    )
