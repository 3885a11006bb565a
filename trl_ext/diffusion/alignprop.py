"""AlignProp (Prabhudesai 2023, 2310.03739): backpropagate a reward through the last denoising steps."""

from dataclasses import dataclass

import torch
from torch import Tensor

from trl_ext.diffusion.config import DiffusionConfig
from trl_ext.diffusion.trainer import DiffusionTrainer
from trl_ext.options import POSITIVE, option

__all__ = ["AlignPropConfig", "AlignPropTrainer"]


@dataclass
class AlignPropConfig(DiffusionConfig):
    """Tune a diffusion model by the gradient of a differentiable reward."""

    backprop_steps: int | None = option(None, "The last steps that the gradient goes through. None is all.", POSITIVE)
    random_backprop: bool = option(True, "Draw that number anew for each update, from 1 to `backprop_steps`.")
    activation_checkpointing: bool | None = option(None, "Trade compute for memory. None does so.")

    def __post_init__(self) -> None:
        if self.gradient_checkpointing is None and self.activation_checkpointing is None:
            self.activation_checkpointing = True
        super().__post_init__()

    def validate(self) -> None:
        super().validate()
        self.require(
            "backprop_steps", (self.backprop_steps or 0) <= self.num_inference_steps, "at most `num_inference_steps`"
        )


class AlignPropTrainer(DiffusionTrainer):
    """Each reward returns a tensor that has a gradient. The loss is minus their weighted sum."""

    config_class = AlignPropConfig

    def backward(self) -> Tensor:
        args, orders = self.args, self.orders.draw(self.args.images_per_round)
        depth = args.backprop_steps or args.num_inference_steps
        if args.random_backprop:
            depth = 1 + int(torch.randint(depth, (), generator=self.choices()))
        own = []
        for numbers in self.own_batches(len(orders), args.per_device_train_batch_size):
            paths, scores = self.generate(batch := [orders[number] for number in numbers], depth)
            self.accelerator.backward(-scores[:, 0].sum() / len(orders))
            self.log_images(batch, paths.images, scores)
            own.append(scores.detach())
        scores = torch.cat(own)
        self.note_rewards(self.accelerator.gather(scores))
        self.lifecycle.metrics.add({"backprop_steps": torch.tensor(depth)})
        return -scores[:, 0].sum() / len(orders)
