"""DDPO (Black 2023, 2305.13301): a clipped policy gradient, in which each denoising step is an action."""

from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import chain
from math import ceil
from pathlib import Path
from typing import TypedDict

import numpy as np
import torch
from torch import Tensor

from trl_ext.diffusion.config import DiffusionConfig
from trl_ext.diffusion.trainer import DiffusionTrainer
from trl_ext.errors import InputError
from trl_ext.options import NOT_NEGATIVE, POSITIVE, option
from trl_ext.trainers.run.lifecycle import Run
from trl_ext.trainers.run.stateful import State, Stateful

__all__ = ["DDPOConfig", "DDPOTrainer"]

ROUND_FILES = "round-{}.pt"  # one for each process


@dataclass
class DDPOConfig(DiffusionConfig):
    """Tune a diffusion model by any reward, with a policy gradient over its denoising steps."""

    epsilon: float = option(1e-4, "A step's probability ratio is clipped at 1 plus or minus this.", POSITIVE)
    advantage_clip: float = option(5.0, "The largest size of an advantage.", POSITIVE)
    timestep_fraction: float = option(
        1.0, "The share of the denoising steps that an update trains.", (lambda share: 0 < share <= 1, "in (0, 1]")
    )
    updates_per_round: int = option(4, "A round samples the images of this many optimiser steps at once.", POSITIVE)
    num_iterations: int = option(1, "Passes over each round.", POSITIVE)
    prompt_buffer_size: int = option(16, "Recent rewards to keep for each prompt. 0 keeps none.", NOT_NEGATIVE)
    prompt_min_count: int = option(16, "With fewer, a reward is compared with its round's instead.", POSITIVE)

    def validate(self) -> None:
        super().validate()
        self.require("eta", self.eta > 0, "positive, as a step without noise has no probability")
        self.refuse_idle(not self.prompt_buffer_size, "prompt_min_count")
        if self.prompt_buffer_size:
            self.require(
                "prompt_min_count",
                1 < self.prompt_min_count <= self.prompt_buffer_size,
                "from 2 to `prompt_buffer_size`",
            )
        if self.rows_per_step * self.updates_per_round < 2:
            raise InputError("A round has one image, and nothing to compare it with. Raise the batch size.")

    @property
    def steps_per_round(self) -> int:
        return self.updates_per_round * self.num_iterations

    @property
    def images_per_round(self) -> int:
        return self.updates_per_round * self.rows_per_step


@dataclass
class PromptStatistics:
    """Some prompts earn more than others whatever is generated, so a reward is judged against its own prompt's."""

    size: int
    min_count: int
    recent: dict[str, list[float]] = field(default_factory=dict)

    def advantages(self, prompts: list[str], rewards: np.ndarray) -> np.ndarray:
        for prompt, reward in zip(prompts, rewards.tolist(), strict=True) if self.size else ():
            self.recent[prompt] = [*self.recent.get(prompt, ()), reward][-self.size :]
        peers = [own if len(own := self.recent.get(prompt, ())) >= self.min_count else rewards for prompt in prompts]
        return (rewards - [np.mean(values) for values in peers]) / (
            np.array([np.std(values) for values in peers]) + 1e-6
        )


class Sample(TypedDict):
    prompt: str
    latents: Tensor
    logps: Tensor
    advantage: float


class StoredRound(Stateful):
    """The images that the current steps train on, and the rewards that they are judged against."""

    def __init__(self, run: Run, own_numbers: set[int]) -> None:
        self._run, self._args, self._own_numbers = run, run.args, own_numbers
        self.samples: dict[int, Sample] = {}  # this process's share, by number
        self.statistics = PromptStatistics(run.args.prompt_buffer_size, run.args.prompt_min_count)

    def load_state_dict(self, state: State, checkpoint: Path | None) -> None:
        saved = state.get("round", {"files": 0})
        self.statistics.recent, self.samples = state.get("rewards", {}), {}
        if not (checkpoint and saved["files"]):
            return
        if saved["images"] != self._args.images_per_round:
            raise InputError(f"{checkpoint} stands within a round of {saved['images']} images. Restore the batch size.")
        for process in range(saved["files"]):  # all of them, as the number of processes may have changed
            samples = torch.load(checkpoint / ROUND_FILES.format(process), weights_only=True)
            self.samples |= {number: sample for number, sample in samples.items() if number in self._own_numbers}

    def snapshot(self, undo: ExitStack) -> None:
        undo.callback(setattr, self, "samples", self.samples)
        undo.callback(setattr, self.statistics, "recent", dict(self.statistics.recent))

    def state_dict(self, checkpoint: Path) -> State:
        args = self._args
        is_in_round = self._run.step % args.steps_per_round > 0 and not args.save_only_model
        if is_in_round:
            torch.save(self.samples, checkpoint / ROUND_FILES.format(args.process_index))
        saved = {"files": args.world_size if is_in_round else 0, "images": args.images_per_round}
        return {"round": saved, "rewards": self.statistics.recent}


class DDPOTrainer(DiffusionTrainer):
    """A reward is any function of the images."""

    config_class = DDPOConfig

    def setup(self) -> None:
        batches = [batch for update in range(self.args.updates_per_round) for batch in self._batches_of(update)]
        self._round = self.lifecycle.add(StoredRound(self.lifecycle, set(chain(*batches))))

    def backward(self) -> Tensor:
        args, position = self.args, self.state.global_step % self.args.steps_per_round
        if position == 0:
            self._sample_round()
        steps = self._steps_to_train()
        count, totals = args.rows_per_step * len(steps), torch.zeros(3, device=args.device)
        for numbers in self._batches_of(position % args.updates_per_round):
            batch = [self._round.samples[number] for number in numbers]
            conditions = self.sampler.conditions([sample["prompt"] for sample in batch])
            latents = torch.stack([sample["latents"] for sample in batch]).to(args.device)
            old_logps = torch.stack([sample["logps"] for sample in batch]).to(args.device)
            advantages = old_logps.new_tensor([sample["advantage"] for sample in batch])
            for step in steps:
                logps = self.sampler.transition(latents[:, step], step, conditions).log_prob(latents[:, step + 1])
                ratio = (change := logps - old_logps[:, step]).exp()
                clipped = ratio.clamp(1 - args.epsilon, 1 + args.epsilon)
                losses = -torch.minimum(advantages * ratio, advantages * clipped)
                self.accelerator.backward(losses.sum() / count)
                totals += torch.stack([losses, change.square() / 2, ratio != clipped]).detach().sum(1) / count
        _, kl, clip_ratio = self.accelerator.reduce(totals, "sum")
        self.lifecycle.metrics.add({"approx_kl": kl, "clip_ratio": clip_ratio})
        return totals[0]

    def _batches_of(self, update: int) -> list[list[int]]:
        """An update's images are sampled in the batches that train them, so that their first ratios are exactly 1."""
        size = self.args.rows_per_step
        return [
            [update * size + number for number in batch]
            for batch in self.own_batches(size, self.args.per_device_train_batch_size)
        ]

    def _steps_to_train(self) -> list[int]:
        noisy = [step for step, std in enumerate(self.sampler.stds) if std]
        self.args.require("num_inference_steps", bool(noisy), "at least 2, as the last step adds no noise")
        chosen = torch.randperm(len(noisy), generator=self.choices())[: ceil(self.args.timestep_fraction * len(noisy))]
        return [noisy[index] for index in sorted(chosen.tolist())]

    def _sample_round(self) -> None:
        orders, self._round.samples = self.orders.draw(self.args.images_per_round), {}
        scores = torch.zeros(len(orders), 1 + len(self.rewards.names), device=self.args.device)
        for update in range(self.args.updates_per_round):
            for numbers in self._batches_of(update):
                paths, scores[numbers] = self.generate(batch := [orders[number] for number in numbers])
                self.log_images(batch, paths.images, scores[numbers])
                for number, latents, logps in zip(numbers, paths.latents.cpu(), paths.logps.cpu(), strict=True):
                    self._round.samples[number] = Sample(
                        prompt=orders[number].prompt, latents=latents, logps=logps, advantage=0
                    )
        scores = self.accelerator.reduce(scores, "sum")
        self.note_rewards(scores)
        advantages = self._round.statistics.advantages(
            [order.prompt for order in orders], scores[:, 0].cpu().double().numpy()
        )
        for number, sample in self._round.samples.items():
            sample["advantage"] = float(advantages[number].clip(-self.args.advantage_clip, self.args.advantage_clip))
