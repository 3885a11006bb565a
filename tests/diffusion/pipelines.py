"""Tiny real diffusers pipelines with random weights, and trainers on them."""

import diffusers
import torch
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTextModelWithProjection, CLIPTokenizer

import trl_ext
from tests.training import SETTINGS

PROMPTS = ["a cat", "a red dog", "the sea"]
LETTERS = "abcdefghijklmnopqrstuvwxyz"
TEXT = {"vocab_size": 54, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT |= {"projection_dim": 8, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1, "max_position_embeddings": 16}
OPTIONS = {"num_inference_steps": 3, "guidance_scale": 2.0, "per_device_train_batch_size": 4, "max_steps": 2}


def clip_tokenizer():
    tokens = ["<|startoftext|>", "<|endoftext|>", *LETTERS, *(f"{letter}</w>" for letter in LETTERS)]
    return CLIPTokenizer(vocab={token: number for number, token in enumerate(tokens)}, merges=[], model_max_length=16)


def tiny_pipeline(is_xl=False, **schedule):
    """Its images have 16 by 16 pixels."""
    torch.manual_seed(0)
    sizes = {"block_out_channels": (8, 8), "norm_num_groups": 2, "layers_per_block": 1}
    xl = {"addition_embed_type": "text_time", "addition_time_embed_dim": 2, "projection_class_embeddings_input_dim": 20}
    schedule = {
        "beta_schedule": "scaled_linear",
        "beta_start": 0.00085,
        "beta_end": 0.012,
        "steps_offset": 1,
    } | schedule
    parts = {
        "unet": diffusers.UNet2DConditionModel(
            **sizes | (xl if is_xl else {}),
            sample_size=8,
            down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
            up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
            mid_block_type=None,
            cross_attention_dim=16 if is_xl else 8,
            attention_head_dim=2,
        ),
        "vae": diffusers.AutoencoderKL(
            **sizes,
            down_block_types=["DownEncoderBlock2D"] * 2,
            up_block_types=["UpDecoderBlock2D"] * 2,
            scaling_factor=4.0,
        ),
        "text_encoder": CLIPTextModel(CLIPTextConfig(**TEXT)),
        "tokenizer": clip_tokenizer(),
        "scheduler": diffusers.PNDMScheduler(**schedule),
    }
    if is_xl:
        second = {
            "text_encoder_2": CLIPTextModelWithProjection(CLIPTextConfig(**TEXT)),
            "tokenizer_2": clip_tokenizer(),
        }
        return diffusers.StableDiffusionXLPipeline(**parts, **second)
    unchecked = {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
    return diffusers.StableDiffusionPipeline(**parts, **unchecked)


def redness(images):
    return (images[:, 0] - images[:, 1:].mean(1)).mean((1, 2))


def build(method, folder, model=None, rows=None, reward_funcs=redness, **options):
    arguments = {name: options.pop(name) for name in ("peft_config", "callbacks", "eval_dataset") if name in options}
    return getattr(trl_ext, f"{method}Trainer")(
        model or tiny_pipeline(),
        reward_funcs,
        getattr(trl_ext, f"{method}Config")(str(folder), **SETTINGS | OPTIONS | options),
        rows or [{"prompt": prompt} for prompt in PROMPTS],
        **arguments,
    )


def trained(*arguments, **options):
    trainer = build(*arguments, **options)
    trainer.train()
    return trainer


def plain_images(pipeline, seeds=(1, 2, 3), **options):
    """From diffusers' own loop."""
    pipeline.set_progress_bar_config(disable=True)
    options = {"num_inference_steps": 3, "guidance_scale": 2.0, "eta": 1.0} | options
    if "negative_prompt" in options:
        options["negative_prompt"] = [options["negative_prompt"]] * len(PROMPTS)
    generators = [torch.Generator().manual_seed(seed) for seed in seeds]
    return pipeline(PROMPTS, generator=generators, output_type="pt", **options).images
