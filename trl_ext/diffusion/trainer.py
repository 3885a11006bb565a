"""The trainer under DDPO and AlignProp: draw prompts, generate and score images, and step."""

from itertools import chain
from math import ceil
from typing import Any

import torch
from torch import Tensor
from transformers import TrainerCallback, TrainingArguments, set_seed
from transformers.trainer_utils import EvalLoopOutput

from trl_ext.data.encoding import EncodingOptions
from trl_ext.data.examples import Reader
from trl_ext.diffusion.model import Denoiser, load_pipeline
from trl_ext.diffusion.prompts import PromptEncoder
from trl_ext.diffusion.rewards import ImageRewards, to_pictures
from trl_ext.diffusion.sampler import Sampler, Trajectories
from trl_ext.diffusion.state import CHOICE, EVALUATION, Order, Orders, PipelineFiles
from trl_ext.errors import InputError
from trl_ext.objectives.advantages import spread
from trl_ext.runs.record import IMAGES
from trl_ext.seeds import seed_from
from trl_ext.sequences import batched, share
from trl_ext.step.finite import withhold_unless_finite
from trl_ext.step.loader import Loader
from trl_ext.trainers import backends
from trl_ext.trainers.config import given_once, listed
from trl_ext.trainers.run.data import DataSpec, TrainingData
from trl_ext.trainers.run.trainer import RunTrainer


class DiffusionTrainer(RunTrainer):
    """A method gives `backward`. The arguments are those of `GRPOTrainer`, with a pipeline or its name as `model`."""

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
        self.args = self.checked_config(args, model, train_dataset, eval_dataset)
        rewards = listed(given_once("reward_funcs", reward_funcs, self.args, "reward_funcs"))
        self.rewards = ImageRewards(rewards, self.args.reward_weights)
        set_seed(self.args.seed)  # for the adapter
        self.pipeline = load_pipeline(model, self.args)
        denoiser = Denoiser(self.pipeline, peft_config)
        encoder = PromptEncoder(self.pipeline.tokenizer, EncodingOptions(keep_fields=True))
        # A row has no image to learn, so what an evaluation holds out is the noise, and not the prompt.
        spec = DataSpec(lambda: Reader("prompt"), encoder, in_memory=True, holds_out_prompts=False)
        data = TrainingData(self.args, spec, denoiser, model)
        data.load(train_dataset, eval_dataset)
        super().__init__(denoiser, data, callbacks, optimizers=optimizers)
        backends.check_in_use(self.args, self.accelerator)
        backends.configure(self.args, self.accelerator, has_adapter=False)
        self.sampler = Sampler(self.model, self.args, self.accelerator.autocast)
        self.lifecycle.files = self.lifecycle.add(PipelineFiles(self.lifecycle))
        self.orders = self.lifecycle.add(Orders(self.lifecycle, self.rewards.names))
        self._images_logged = 0, 0  # a step, and how many it has
        self.setup()

    # What a method defines

    def setup(self) -> None:
        """Called last in the constructor, so that a subclass need not repeat its signature."""

    def backward(self) -> Tensor:
        """Leave this process's share of a step's gradient in the model, and return its share of the loss."""
        raise NotImplementedError

    # What a method uses

    def own_batches(self, count: int, size: int) -> list[list[int]]:
        """This process's share of the numbers below `count`."""
        return list(batched(range(*share(count, self.args.process_index, self.args.world_size)), size))

    def generate(self, orders: list[Order], steps_with_gradient: int = 0) -> tuple[Trajectories, Tensor]:
        """Also returns each image's reward, and then each of its parts."""
        prompts, seeds = [order.prompt for order in orders], [order.seed for order in orders]
        paths = self.sampler.sample(prompts, seeds, steps_with_gradient)
        if not paths.images.isfinite().all():
            raise FloatingPointError("The images are not finite. Use bf16 or float32 for fp16, or a lower rate.")
        with torch.set_grad_enabled(steps_with_gradient > 0):
            return paths, self.rewards(paths.images, [order.example for order in orders])

    def choices(self) -> torch.Generator:
        """Random numbers for this step, alike on all processes."""
        return torch.Generator().manual_seed(seed_from(self.args.seed, CHOICE, self.state.global_step))

    def note_rewards(self, scores: Tensor) -> None:
        names = [f"rewards/{name}/mean" for name in self.rewards.names]
        self.lifecycle.metrics.add(
            dict(zip(["reward", *names], scores.T, strict=True)) | {"reward_std": spread(scores[:, 0])}
        )

    def log_images(self, orders: list[Order], images: Tensor, scores: Tensor) -> None:
        """Called on a round's batches in turn. It keeps their first images, if one of its steps is logged."""
        step, every = self.state.global_step + 1, self.state.logging_steps
        if not self.lifecycle.record or not (
            step == 1 or any((step + ahead) % every == 0 for ahead in range(self.args.steps_per_round))
        ):
            return
        done = self._images_logged[1] if self._images_logged[0] == step else 0
        pictures, samples = to_pictures(images[: self.args.log_images - done]), []
        for number, (picture, order, row) in enumerate(zip(pictures, orders, scores.tolist(), strict=False), done + 1):
            name = f"{IMAGES}/step-{step:06}-{number}.png"
            (self.lifecycle.record.folder / IMAGES).mkdir(exist_ok=True)
            picture.save(self.lifecycle.record.folder / name)
            sample = {"step": step, "row": order.example.row, "prompt": order.prompt, "completion": name}
            rewards = dict(zip(self.rewards.names, row[1:], strict=True))
            samples.append(sample | {"stop_reason": "stop", "reward": row[0], "rewards": rewards})
        self.lifecycle.record.add_samples(samples)
        self._images_logged = step, done + len(samples)

    # Training and evaluation

    def training_step(self, model: Any, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Tensor:
        """The last micro-batch takes the whole step. It bypasses DDP, which expects one forward pass per backward."""
        if not inputs["holds_step"]:
            return torch.zeros((), device=self.args.device)
        if callable(getattr(self.optimizer, "train", None)):  # schedule-free optimisers
            self.optimizer.train()
        loss = self.accelerator.reduce(self.backward(), "sum")
        for weight in self.model.parameters() if self.args.world_size > 1 else ():
            if weight.grad is not None:
                torch.distributed.all_reduce(weight.grad)
        if not withhold_unless_finite(self.model, self.accelerator, loss):
            self.lifecycle.stop(
                FloatingPointError("A gradient was not finite. Use bf16 or float32 for fp16, or a lower rate.")
            )
        self.lifecycle.metrics.add({"loss": loss})
        return loss

    def evaluation_loop(self, dataloader: Loader, *_: Any, metric_key_prefix: str = "eval", **__: Any) -> Any:
        """Each evaluation starts from the same noise. Its loss is minus the reward."""
        if callable(getattr(self.optimizer, "eval", None)):
            self.optimizer.eval()
        examples = list(chain.from_iterable(dataloader))
        orders = [Order(row, seed_from(self.args.seed, EVALUATION, number)) for number, row in enumerate(examples)]
        scores = torch.zeros(len(orders), 1 + len(self.rewards.names), device=self.args.device)
        for numbers in self.own_batches(len(orders), self.args.per_device_eval_batch_size):
            scores[numbers] = self.generate([orders[number] for number in numbers])[1]
        with self.lifecycle.metrics.evaluating() as means:
            self.note_rewards(self.accelerator.reduce(scores, "sum"))
        metrics = {f"{metric_key_prefix}_{name}": value for name, value in means.take().items()}
        metrics[f"{metric_key_prefix}_loss"] = -metrics[f"{metric_key_prefix}_reward"]
        return EvalLoopOutput(None, None, metrics, len(orders))

    def get_train_dataloader(self) -> Loader:
        data = self.training_data
        return data.clock(
            None if data.is_stream else ceil(len(data.train) / self.args.images_per_round) * self.args.steps_per_round
        )
