"""The sampler and the rewards, against diffusers, the Gaussian density and transformers."""

import io

import pytest
import torch
from PIL import Image
from transformers import CLIPConfig, CLIPImageProcessor, CLIPModel, CLIPProcessor

from tests.diffusion.pipelines import PROMPTS, TEXT, build, clip_tokenizer, plain_images, tiny_pipeline
from trl_ext.diffusion import ClipScore, jpeg_compressibility
from trl_ext.diffusion.rewards import to_pictures


@pytest.mark.parametrize("is_xl", [False, True])
@pytest.mark.parametrize(
    "options",
    [{}, {"guidance_scale": 1.0, "eta": 0.0}, {"negative_prompt": "fog", "eta": 0.5, "height": 24, "width": 8}],
)
def test_images_are_those_of_the_plain_pipeline(is_xl, options, tmp_path):
    trainer = build("AlignProp", tmp_path, tiny_pipeline(is_xl), **options)
    images = trainer.sampler.sample(PROMPTS, [1, 2, 3]).images
    assert images.std() > 0.05
    torch.testing.assert_close(images, plain_images(trainer.pipeline, **options), atol=1e-4, rtol=0)


@pytest.mark.parametrize("prediction_type", ["epsilon", "v_prediction"])
def test_a_steps_log_probability_is_the_gaussian_density_of_the_ddim_paper(prediction_type, tmp_path):
    trainer = build(
        "DDPO",
        tmp_path,
        tiny_pipeline(prediction_type=prediction_type, set_alpha_to_one=False),
        eta=0.7,
        guidance_scale=1.0,
    )
    pipeline, paths = trainer.pipeline, trainer.sampler.sample(PROMPTS, [1, 2, 3])
    text = pipeline.encode_prompt(PROMPTS, "cpu", 1, False)[0]
    for step, (time, next_time) in enumerate([(667, 334), (334, 1), (1, 0)]):
        now, then = pipeline.scheduler.alphas_cumprod[[time, next_time]]
        latents = paths.latents[:, step]
        noise = pipeline.unet(latents, time, text).sample
        noise = noise if prediction_type == "epsilon" else now.sqrt() * noise + (1 - now).sqrt() * latents
        std = 0.7 * ((1 - then) / (1 - now) * (1 - now / then)).sqrt()
        clean = (latents - (1 - now).sqrt() * noise) / now.sqrt()
        density = torch.distributions.Normal(then.sqrt() * clean + (1 - then - std**2).sqrt() * noise, std)
        wanted = density.log_prob(paths.latents[:, step + 1]).mean((1, 2, 3))
        torch.testing.assert_close(paths.logps[:, step], wanted, atol=1e-3, rtol=0)


def test_compressibility_is_minus_the_size_of_the_file():
    noise = torch.rand(1, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    flat, noisy = jpeg_compressibility(torch.cat([torch.ones(1, 3, 32, 32), noise]))
    Image.new("RGB", (32, 32), "white").save(file := io.BytesIO(), "JPEG", quality=95)
    assert noisy < flat == -len(file.getvalue()) / 1000


def test_the_clip_score_is_that_of_clips_own_processor_and_has_a_gradient(tmp_path):
    torch.manual_seed(0)
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = CLIPModel(CLIPConfig(text_config=TEXT, vision_config=vision | {"image_size": 8, "patch_size": 4}))
    processor = CLIPProcessor(CLIPImageProcessor(size={"shortest_edge": 8}, crop_size=8), clip_tokenizer())
    model.save_pretrained(tmp_path), processor.save_pretrained(tmp_path)
    images = torch.nn.functional.interpolate(torch.rand(3, 3, 2, 3), (16, 24)).requires_grad_()
    scores = ClipScore(str(tmp_path))(images, PROMPTS)
    inputs = processor(text=PROMPTS, images=to_pictures(images), padding=True, return_tensors="pt")
    wanted = model(**inputs).logits_per_image.diagonal() / model.logit_scale.exp()
    torch.testing.assert_close(scores, wanted, atol=2e-3, rtol=0)
    assert torch.autograd.grad(scores.sum(), images)[0].abs().sum() > 0
