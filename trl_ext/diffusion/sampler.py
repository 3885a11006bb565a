"""DDIM sampling, one step at a time, as a policy whose steps are Gaussian."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trl_ext.diffusion.config import DiffusionConfig
from trl_ext.diffusion.model import Denoiser
from trl_ext.errors import InputError

Conditions = dict[str, Any]  # the UNet's keywords. Under guidance the negative prompts come first.


class Transition(NamedTuple):
    """The distribution of the next latents."""

    mean: Tensor
    std: float

    def log_prob(self, latents: Tensor) -> Tensor:
        """Averaged over each image's numbers, as in DDPO's code, for which its clip range was chosen."""
        distance = ((latents - self.mean) / self.std).square().flatten(1).mean(1)
        return -distance / 2 - math.log(self.std * math.sqrt(math.tau))


class Sampler:
    def __init__(
        self, model: Denoiser, args: DiffusionConfig, autocast: Callable[[], AbstractContextManager[Any]]
    ) -> None:
        self._model, self._pipeline, self._args, self._autocast = model, model.pipeline, args, autocast
        scale, config = self._pipeline.vae_scale_factor, model.unet.config
        own = [config.sample_size] * 2 if isinstance(config.sample_size, int) else config.sample_size
        self._size = args.height or own[0] * scale, args.width or own[1] * scale
        for name, side in zip(("height", "width"), self._size, strict=True):
            args.require(name, side % scale == 0, f"a multiple of {scale}")
        self._shape = config.in_channels, *(side // scale for side in self._size)
        # Its own, as using the pipeline between steps would change the timesteps of a shared one.
        self._scheduler = type(self._pipeline.scheduler).from_config(self._pipeline.scheduler.config)
        if args.num_inference_steps >= (trained := self._scheduler.config.num_train_timesteps):
            raise InputError(f"`num_inference_steps` must be below the {trained} that the model was trained with.")
        self._scheduler.set_timesteps(args.num_inference_steps)
        zero = torch.zeros(1, 1, 1, 1)
        self.stds = [self._step(zero, zero, step, zero + 1).item() for step in range(args.num_inference_steps)]

    @torch.no_grad()
    def conditions(self, prompts: list[str]) -> Conditions:
        args, is_guided = self._args, self._args.guidance_scale > 1
        negative = None if args.negative_prompt is None else [args.negative_prompt] * len(prompts)
        text, negative_text, *pooled = self._pipeline.encode_prompt(
            prompt=prompts,
            device=args.device,
            num_images_per_prompt=1,
            do_classifier_free_guidance=is_guided,
            negative_prompt=negative,
        )
        dtype = self._model.unet.dtype
        states = (torch.cat([negative_text, text]) if is_guided else text).to(dtype)
        if not pooled:
            return {"encoder_hidden_states": states}
        embeds = (torch.cat(pooled[::-1]) if is_guided else pooled[0]).to(dtype)
        sizes = states.new_tensor([*self._size, 0, 0, *self._size]).repeat(len(states), 1)  # SDXL's, with no crop
        return {"encoder_hidden_states": states, "added_cond_kwargs": {"text_embeds": embeds, "time_ids": sizes}}

    def transition(self, latents: Tensor, step: int, conditions: Conditions) -> Transition:
        scale = self._args.guidance_scale
        inputs = (torch.cat([latents, latents]) if scale > 1 else latents).to(self._model.unet.dtype)
        with self._autocast():
            prediction = self._model(inputs, self._scheduler.timesteps[step], **conditions).float()
        if scale > 1:
            unguided, prompted = prediction.chunk(2)
            prediction = unguided + scale * (prompted - unguided)
        return Transition(self._step(prediction, latents, step, torch.zeros_like(latents)), self.stds[step])

    def sample(self, prompts: list[str], seeds: list[int], steps_with_gradient: int = 0) -> "Trajectories":
        """Each image has its own seed, and so does not depend on its batch."""
        generators, conditions = [torch.Generator().manual_seed(seed) for seed in seeds], self.conditions(prompts)

        def noise() -> Tensor:
            draws = [torch.randn(self._shape, generator=generator) for generator in generators]
            return torch.stack(draws).to(self._args.device)

        latents, logps = [noise()], []
        for step, std in enumerate(self.stds):
            with torch.set_grad_enabled(step >= len(self.stds) - steps_with_gradient):
                transition = self.transition(latents[-1], step, conditions)
                latents.append(transition.mean + std * noise())
            logps.append(transition.log_prob(latents[-1]).detach() if std else latents[0].new_zeros(len(seeds)))
        with torch.set_grad_enabled(steps_with_gradient > 0):
            images = self._decode(latents[-1])
        return Trajectories(images, torch.stack(latents, 1).detach(), torch.stack(logps, 1))

    def _step(self, prediction: Tensor, latents: Tensor, step: int, noise: Tensor) -> Tensor:
        timestep = self._scheduler.timesteps[step]
        return self._scheduler.step(prediction, timestep, latents, self._args.eta, variance_noise=noise).prev_sample

    def _decode(self, latents: Tensor) -> Tensor:
        vae = self._pipeline.vae
        latents = latents / vae.config.scaling_factor
        if vae.config.latents_mean and vae.config.latents_std:
            mean, std = (
                latents.new_tensor(values)[:, None, None]
                for values in (vae.config.latents_mean, vae.config.latents_std)
            )
            latents = latents * std + mean
        return (vae.decode(latents.to(vae.dtype)).sample.float() / 2 + 0.5).clamp(0, 1)


class Trajectories(NamedTuple):
    images: Tensor
    latents: Tensor  # [images, steps + 1, ...]
    logps: Tensor  # [images, steps], and 0 at a step that adds no noise
