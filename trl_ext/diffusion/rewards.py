"""Images in, scores out. A reward is given `images` as [images, 3, height, width] from 0 to 1."""

import io
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import AutoImageProcessor, CLIPModel

from trl_ext.errors import InputError, did_you_mean, import_extra
from trl_ext.functions import load_function, names_function
from trl_ext.models.loading import explaining
from trl_ext.models.tokenizing import load_tokenizer
from trl_ext.rewards.calling import Reward, name_apart
from trl_ext.sequences import Example


def to_pictures(images: Tensor) -> list[Any]:
    pixels = (images.detach().float() * 255).round().byte().permute(0, 2, 3, 1).cpu().numpy()
    return list(map(import_extra("PIL.Image", "diffusers").fromarray, pixels))


def jpeg_compressibility(images: Tensor) -> list[float]:
    """Minus each image's size in kB, as a JPEG of quality 95. It has no gradient."""
    sizes = []
    for picture in to_pictures(images):
        picture.save(file := io.BytesIO(), "JPEG", quality=95)
        sizes.append(-file.tell() / 1000)
    return sizes


class ClipScore:
    """The cosine between CLIP's embeddings of an image and of its prompt. It has a gradient.

    Args:
        model: A CLIP model's name or folder.
    """

    __name__ = "clip_score"

    def __init__(self, model: str = "openai/clip-vit-base-patch32") -> None:
        self.name = model

    def __call__(self, images: Tensor, prompts: list[str]) -> Tensor:
        model, processor, tokenizer = self._parts
        length = model.config.text_config.max_position_embeddings
        texts = tokenizer(prompts, padding=True, truncation=True, max_length=length, return_tensors="pt")
        pixels = _centre(images.float(), model.config.vision_config.image_size)
        mean, std = (pixels.new_tensor(values)[:, None, None] for values in (processor.image_mean, processor.image_std))
        output = model.to(images.device)(**texts.to(images.device), pixel_values=(pixels - mean) / std)
        return (output.image_embeds * output.text_embeds).sum(1)

    @cached_property
    def _parts(self) -> tuple[Any, Any, Any]:
        with explaining("a CLIP model", self.name):
            model, report = CLIPModel.from_pretrained(self.name, dtype=torch.float32, output_loading_info=True)
            if report["missing_keys"]:
                raise ValueError("it is a model of another kind")
            processor = AutoImageProcessor.from_pretrained(self.name, trust_remote_code=False)
        return model.requires_grad_(False), processor, load_tokenizer(self.name, {})


def _centre(images: Tensor, size: int) -> Tensor:
    """Resized and cropped as CLIP's processor does it, which would lose the gradient."""
    height, width = (size * side // min(images.shape[2:]) for side in images.shape[2:])
    resized = functional.interpolate(images, (height, width), mode="bicubic", antialias=True).clamp(0, 1)
    return resized.narrow(2, (height - size) // 2, size).narrow(3, (width - size) // 2, size)


class ImageRewards:
    """All the rewards of a run."""

    def __init__(self, rewards: list[Any], weights: list[float] | None) -> None:
        if not rewards:
            raise InputError("There is no reward. Give `reward_funcs`: a function, jpeg_compressibility or clip_score.")
        self._rewards = [Reward(_found(reward), "image") for reward in rewards]
        self.names = name_apart(self._rewards)
        self._weights = weights or [1.0] * len(rewards)
        if len(self._weights) != len(rewards):
            raise InputError(f"There are {len(rewards)} rewards and {len(self._weights)} `reward_weights`.")

    def __call__(self, images: Tensor, examples: list[Example]) -> Tensor:
        """[images, 1 + rewards]: the weighted sum, and each reward. It has a gradient if the images have."""
        rows = [example.fields or {} for example in examples]
        inputs: dict[str, Any] = {name: [row.get(name) for row in rows] for name in set().union(*rows)}
        inputs |= {"prompts": inputs.pop("prompt"), "images": images}
        scores = torch.stack([_scores(reward, inputs).to(images.device, torch.float32) for reward in self._rewards], 1)
        return torch.cat([scores @ scores.new_tensor(self._weights)[:, None], scores], 1)


def _scores(reward: Reward, inputs: dict[str, Any]) -> Tensor:
    if inputs["images"].requires_grad:
        return reward.differentiable(inputs)
    if None in (scores := reward.start(inputs)()):
        raise InputError(f"The reward `{reward.name}` returned None. Every image needs a score.")
    return torch.tensor(scores)


def _found(given: Any) -> Any:
    if not isinstance(given, str):
        if isinstance(given, type) or not callable(given):
            raise InputError(f"A reward is a function, an instance or a name, and {given!r} is none of these.")
        return given
    if names_function(given):
        return _found(load_function(given))
    built_in = {reward.__name__: reward for reward in (jpeg_compressibility, ClipScore())}
    if given not in built_in:
        choices = ", ".join(built_in)
        raise InputError(
            f"There is no reward `{given}`.{did_you_mean(given, built_in)} Give {choices} or file.py:function."
        )
    return built_in[given]
