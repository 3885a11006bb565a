"""Load a pipeline, make its UNet trainable, and save what was trained as diffusers reads it."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trl_ext.diffusion.config import DiffusionConfig
from trl_ext.errors import InputError, import_extra
from trl_ext.models.loading import explaining, has_adapter
from trl_ext.models.trainable import raise_trainable_to_float32

ATTENTION = ["to_q", "to_k", "to_v", "to_out.0"]


class Denoiser(nn.Module):
    """A pipeline's UNet as `Trainer`'s model. Its state is the trainable weights alone."""

    def __init__(self, pipeline: Any, peft_config: Any) -> None:
        super().__init__()
        self.pipeline, self.unet, self.name_or_path = pipeline, pipeline.unet, pipeline.name_or_path or ""
        for part in pipeline.components.values():
            if isinstance(part, nn.Module):
                part.requires_grad_(part is self.unet and peft_config is None)
        if peft_config is not None:
            self._add_adapter(peft_config)
        raise_trainable_to_float32(self)
        self.eval()  # with dropout, the policy that is trained would not be the one that sampled

    def forward(self, latents: Tensor, timestep: Tensor, **conditions: Any) -> Tensor:
        return self.unet(latents, timestep, **conditions).sample

    def activation_checkpointing_enable(self, **_: Any) -> None:
        self.unet.enable_gradient_checkpointing()
        self.pipeline.vae.enable_gradient_checkpointing()

    def state_dict(self, *_: Any, **__: Any) -> dict[str, Tensor]:  # type: ignore[override]
        return {name: it.detach().contiguous() for name, it in self.unet.named_parameters() if it.requires_grad}

    def load_state_dict(self, state_dict: Any, *_: Any, **__: Any) -> Any:
        return self.unet.load_state_dict(self.unet.state_dict() | state_dict)

    def save_for_diffusers(self, folder: Path) -> None:
        if not has_adapter(self.unet):
            self.pipeline.save_pretrained(folder)
            return
        weights = import_extra("peft", "diffusers").get_peft_model_state_dict(self.unet)
        settings = self.unet.peft_config["default"].to_dict()  # without them, `lora_alpha` would be taken for `r`
        self.pipeline.save_lora_weights(folder, unet_lora_layers=weights, unet_lora_adapter_metadata=settings)

    def _add_adapter(self, config: Any) -> None:
        if config.peft_type != "LORA" or config.modules_to_save or config.bias != "none":
            raise InputError(
                "A diffusers pipeline loads plain LoRA only. Give a `LoraConfig` that trains nothing else."
            )
        try:
            self.unet.add_adapter(replace(config, task_type=None, target_modules=config.target_modules or ATTENTION))
        except ValueError as error:
            raise InputError(f"Cannot add the adapter: {error}") from error


def load_pipeline(model: Any, args: DiffusionConfig) -> Any:
    given: Any = args.model_init_kwargs or {}
    """With a DDIM scheduler, on the run's device."""
    diffusers = import_extra("diffusers", "diffusers")
    options = {name: value for name, value in given.items() if value is not None}
    if isinstance(model, str | Path):
        model = _from_pretrained(diffusers, str(model), {"trust_remote_code": args.trust_remote_code} | options)
    elif options:
        raise InputError(
            "`model_init_kwargs` cannot apply to a pipeline that is already loaded. Pass its name instead."
        )
    kinds = diffusers.StableDiffusionPipeline, diffusers.StableDiffusionXLPipeline
    if not isinstance(model, kinds) or model.unet.config.time_cond_proj_dim:
        raise InputError(
            f"This {type(model).__name__} is not supported. Use a text-to-image pipeline of Stable Diffusion 1, 2 or "
            "XL that is not distilled for guidance."
        )
    if any(map(has_adapter, model.components.values())):
        raise InputError("The pipeline has an adapter. Call its `fuse_lora()` and `unload_lora_weights()` first.")
    if not isinstance(model.scheduler, diffusers.DDIMScheduler):
        model.scheduler = diffusers.DDIMScheduler.from_config(model.scheduler.config, clip_sample=False)
    if model.vae.dtype == torch.float16 and model.vae.config.force_upcast:
        model.vae.float()  # it overflows otherwise
    return model.to(args.device)


def _from_pretrained(diffusers: Any, name: str, options: dict[str, Any]) -> Any:
    if "attn_implementation" in options:
        raise InputError("`attn_implementation` is for language models. Leave it out.")
    if isinstance(dtype := options.get("dtype"), str):
        options["dtype"] = None if dtype == "auto" else getattr(torch, dtype)
    with explaining("a diffusion pipeline", name):
        return diffusers.DiffusionPipeline.from_pretrained(name, **options)
