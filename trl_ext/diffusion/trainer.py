"""The trainer under DDPO and AlignProp: draw prompts, generate and score images, and step."""

from collections.abc import Callable, Iterator
from itertools import chain, islice
from math import ceil
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import TrainerCallback, TrainingArguments, set_seed
from transformers.trainer_utils import EvalLoopOutput

from trl_ext.data.encoding import EncodingOptions
from trl_ext.data.held import HeldData
from trl_ext.data.sources import Source
from trl_ext.diffusion.model import Denoiser, load_pipeline
from trl_ext.diffusion.prompts import PromptEncoder
from trl_ext.diffusion.rewards import ImageRewards, to_pictures
from trl_ext.diffusion.sampler import Sampler, Trajectories
from trl_ext.errors import InputError
from trl_ext.models.loading import has_adapter
from trl_ext.models.weights import describe_adapter
from trl_ext.objectives.advantages import spread
from trl_ext.runs.record import IMAGES
from trl_ext.seeds import seed_from
from trl_ext.sequences import Example, batched, share
from trl_ext.step.finite import withhold_unless_finite
from trl_ext.step.loader import Clock, EpochClock, Loader
from trl_ext.step.metrics import Means
from trl_ext.trainers import backends
from trl_ext.trainers.config import given_once, listed
from trl_ext.trainers.feeding import DataTrainer

TRAINING, EVALUATION, CHOICE = range(3)  # keys for seeds


class Order(NamedTuple):
    """An image to make."""

    example: Example
    seed: int

    @property
    def prompt(self) -> str:
        return (self.example.fields or {})["prompt"]


class DiffusionTrainer(DataTrainer):
    """A method gives `backward`. The arguments are those of `GRPOTrainer`, with a pipeline or its name as `model`."""

    task = "prompt"
    encoder_class = PromptEncoder
    _prompts: Iterator[Example]
    _drawn: int  # prompts, since the run began
    _images_logged: tuple[int, int]  # a step, and how many it has

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: TrainingArguments | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        quantization_config: Any = None,
        peft_config: Any = None,
    ) -> None:
        if isinstance(reward_funcs, TrainingArguments):
            raise InputError("The second argument is `reward_funcs`. Pass the config by name, as `args=`.")
        if quantization_config is not None:
            raise InputError("Diffusion models are not quantised here. To save memory, set `dtype` with an adapter.")
        self._take_config(args, model, train_dataset, eval_dataset)
        rewards = listed(given_once("reward_funcs", reward_funcs, self.args, "reward_funcs"))
        self.rewards = ImageRewards(rewards, self.args.reward_weights)
        set_seed(self.args.seed)  # for the adapter
        self.pipeline = load_pipeline(model, self.args)
        train_dataset, eval_dataset = self._prepare_all(train_dataset, eval_dataset, self.pipeline.tokenizer)
        super().__init__(
            model=Denoiser(self.pipeline, peft_config),
            args=self.args,
            train_dataset=train_dataset,
            eval_dataset=eval_dataset,
            callbacks=callbacks,
            optimizers=optimizers,
        )
        backends.check_in_use(self.args, self.accelerator, has_adapter=False)
        self.sampler = Sampler(self.model, self.args, self.accelerator.autocast)
        self.means = Means()

    # What a method defines

    def backward(self) -> Tensor:
        """Leave this process's share of a step's gradient in the model, and return its share of the loss."""
        raise NotImplementedError

    @property
    def steps_per_round(self) -> int:
        """The optimiser steps that one draw of prompts lasts."""
        return 1

    @property
    def images_per_round(self) -> int:
        return self.args.rows_per_step

    # What a method uses

    def draw(self) -> list[Order]:
        """A round's images, for all processes. Few prompts come several times, each with its own noise."""
        examples = list(islice(self._prompts, self.images_per_round))
        self.check_same_rows(self.train_dataset, examples)
        first, self._drawn = self._drawn, self._drawn + len(examples)
        return [Order(it, seed_from(self.args.seed, TRAINING, number)) for number, it in enumerate(examples, first)]

    def own_batches(self, count: int, size: int) -> list[list[int]]:
        """This process's share of the numbers below `count`."""
        return list(batched(range(*share(count, self.args.process_index, self.args.world_size)), size))

    def generate(self, orders: list[Order], steps_with_gradient: int = 0) -> tuple[Trajectories, Tensor]:
        """Also returns each image's reward, and then each of its parts."""
        paths = self.sampler.sample([it.prompt for it in orders], [it.seed for it in orders], steps_with_gradient)
        if not paths.images.isfinite().all():
            raise FloatingPointError("The images are not finite. Use bf16 or float32 for fp16, or a lower rate.")
        with torch.set_grad_enabled(steps_with_gradient > 0):
            return paths, self.rewards(paths.images, [it.example for it in orders])

    def choices(self) -> torch.Generator:
        """Random numbers for this step, alike on all processes."""
        return torch.Generator().manual_seed(seed_from(self.args.seed, CHOICE, self.state.global_step))

    def note_rewards(self, scores: Tensor, means: Means) -> None:
        names = [f"rewards/{name}/mean" for name in self.rewards.names]
        means.add(dict(zip(["reward", *names], scores.T, strict=True)) | {"reward_std": spread(scores[:, 0])})

    def log_images(self, orders: list[Order], images: Tensor, scores: Tensor) -> None:
        """Called on a round's batches in turn. It keeps their first images, if one of its steps is logged."""
        step, every = self.state.global_step + 1, self.state.logging_steps
        if not self.record or not (step == 1 or any((step + it) % every == 0 for it in range(self.steps_per_round))):
            return
        done = self._images_logged[1] if self._images_logged[0] == step else 0
        pictures, samples = to_pictures(images[: self.args.log_images - done]), []
        for number, (picture, order, row) in enumerate(zip(pictures, orders, scores.tolist(), strict=False), done + 1):
            name = f"{IMAGES}/step-{step:06}-{number}.png"
            (self.record.folder / IMAGES).mkdir(exist_ok=True)
            picture.save(self.record.folder / name)
            sample = {"step": step, "row": order.example.row, "prompt": order.prompt, "completion": name}
            rewards = dict(zip(self.rewards.names, row[1:], strict=True))
            samples.append(sample | {"stop_reason": "stop", "reward": row[0], "rewards": rewards})
        self.record.add_samples(samples)
        self._images_logged = step, done + len(samples)

    # Training and evaluation

    def training_step(self, model: Any, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Tensor:
        """The last micro-batch takes the whole step. It bypasses DDP, which expects one forward pass per backward."""
        if not self.accelerator.sync_gradients:
            return torch.zeros((), device=self.args.device)
        if callable(getattr(self.optimizer, "train", None)):  # schedule-free optimisers
            self.optimizer.train()
        loss = self.accelerator.reduce(self.backward(), "sum")
        for weight in self.model.parameters() if self.args.world_size > 1 else ():
            if weight.grad is not None:
                torch.distributed.all_reduce(weight.grad)
        if not withhold_unless_finite(self.model, self.accelerator, loss):
            self.stop(FloatingPointError("A gradient was not finite. Use bf16 or float32 for fp16, or a lower rate."))
        self.means.add({"loss": loss})
        return loss

    def evaluation_loop(self, dataloader: Loader, *_: Any, metric_key_prefix: str = "eval", **__: Any) -> Any:
        """Each evaluation starts from the same noise. Its loss is minus the reward."""
        if callable(getattr(self.optimizer, "eval", None)):
            self.optimizer.eval()
        examples = list(chain.from_iterable(dataloader))
        orders = [Order(it, seed_from(self.args.seed, EVALUATION, number)) for number, it in enumerate(examples)]
        scores = torch.zeros(len(orders), 1 + len(self.rewards.names), device=self.args.device)
        for numbers in self.own_batches(len(orders), self.args.per_device_eval_batch_size):
            scores[numbers] = self.generate([orders[number] for number in numbers])[1]
        self.note_rewards(self.accelerator.reduce(scores, "sum"), means := Means())
        metrics = {f"{metric_key_prefix}_{name}": value for name, value in means.take().items()}
        metrics[f"{metric_key_prefix}_loss"] = -metrics[f"{metric_key_prefix}_reward"]
        return EvalLoopOutput(None, None, metrics, len(orders))

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            logs.update(self.means.take())
        super().log(logs, start_time)

    # Data

    def holds_out_prompts(self) -> bool:
        return False  # a row has no image to learn, and what an evaluation holds out is the noise

    def encoding_options(self) -> EncodingOptions:
        return EncodingOptions(keep_fields=True)

    def prepare_source(self, source: Source, is_training: bool) -> Any:
        if source.is_stream:
            return super().prepare_source(source, is_training)
        return HeldData(source, self.reader(), self.encoder, self.args.skip_bad_rows)

    def get_train_dataloader(self) -> Loader:
        sizes = self.train_dataset, self.args.rows_per_step, self.args.gradient_accumulation_steps
        if not hasattr(self.train_dataset, "__len__"):
            return Clock(*sizes)
        return EpochClock(*sizes, steps=ceil(len(self.train_dataset) / self.images_per_round) * self.steps_per_round)

    # The run

    def describe_objective(self) -> dict[str, Any]:
        adapter = describe_adapter(self.model.unet) if has_adapter(self.model.unet) else {}
        own = {"reward_funcs": self.rewards.names, "has adapter": bool(adapter)}
        return super().describe_objective() | own | adapter

    def before_training(self, checkpoint: Path | None, state: dict[str, Any]) -> None:
        super().before_training(checkpoint, state)
        self.means, self._images_logged = Means(state.get("unlogged", {})), (0, 0)
        self._drawn = 0 if self.args.ignore_data_skip else state.get("prompts_drawn", 0)
        self._prompts = chain.from_iterable(self.train_loader(1, 1).from_batch(self._drawn))

    def save_state(self, checkpoint: Path) -> dict[str, Any]:
        return super().save_state(checkpoint) | {"prompts_drawn": self._drawn, "unlogged": self.means.totals}

    def write_model(self, target: Path, is_checkpoint: bool, write_as_usual: Callable[[], None]) -> None:
        """A whole pipeline is written only at the end, as most of it never changes."""
        if is_checkpoint:
            write_as_usual()
        if self.args.should_save and (has_adapter(self.model.unet) or not is_checkpoint):
            self.model.save_for_diffusers(target)
