"""The options that both diffusion trainers have."""

from dataclasses import dataclass

from trl_ext.errors import InputError
from trl_ext.options import NOT_NEGATIVE, POSITIVE, SHARE, option
from trl_ext.trainers.backends import wants_fsdp
from trl_ext.trainers.run_config import RunConfig

# Those of `TrainingArguments` that have nothing to act on here.
IDLE = (
    *("activation_checkpointing_kwargs", "auto_find_batch_size", "batch_eval_metrics", "dataloader_drop_last"),
    *("dataloader_num_workers", "ddp_static_graph", "eval_accumulation_steps", "label_smoothing_factor"),
    *("neftune_noise_alpha", "push_to_hub", "torch_compile", "use_liger_kernel"),
)


@dataclass
class DiffusionConfig(RunConfig):
    """Batch sizes count images. Sampling is by DDIM, and its options are those of a diffusers pipeline."""

    learning_rate: float = option(3e-4, "The peak learning rate. This suits LoRA; all weights need about 1e-5.")
    reward_funcs: list[str] | None = option(None, "jpeg_compressibility, clip_score, or file.py:function.")
    reward_weights: list[float] | None = option(None, "The weight of each reward in their sum.")
    num_inference_steps: int = option(50, "Denoising steps for each image.", POSITIVE)
    guidance_scale: float = option(
        5.0, "Classifier-free guidance. 1 switches it off.", (lambda scale: scale >= 1, "1 or more")
    )
    eta: float = option(1.0, "The noise that each step adds, from none to that of DDPM.", SHARE)
    negative_prompt: str | None = option(None, "What guidance steers away from.")
    height: int | None = option(None, "In pixels. None takes the model's.", POSITIVE)
    width: int | None = option(None, "In pixels. None takes the model's.", POSITIVE)
    log_images: int = option(
        4, "Images to write to sample-images/ for each logged step.", NOT_NEGATIVE, may_change=True
    )

    def validate(self) -> None:
        super().validate()
        if self.deepspeed_plugin is not None or wants_fsdp(self):
            raise InputError("Diffusion models are not sharded. Launch without DeepSpeed and FSDP.")
        self.refuse_idle(True, *IDLE)
        self.refuse_idle(self.guidance_scale == 1, "negative_prompt")

    @property
    def steps_per_round(self) -> int:
        """The optimiser steps that one draw of prompts lasts."""
        return 1

    @property
    def images_per_round(self) -> int:
        return self.rows_per_step
