"""With images too, two real processes give what one gives."""

import pytest
from diffusers import UNet2DConditionModel
from transformers import AutoModelForImageTextToText

from tests.diffusion.pipelines import tiny_pipeline
from tests.distributed import media_worker
from tests.distributed.launching import assert_same_run, launch, metrics_in
from tests.media.models import save_multimodal
from tests.training import assert_same_update, weights

pytestmark = pytest.mark.distributed


def train_twice(method, backend, folder):
    model = str(folder / "model")
    done = launch(
        "-m", "tests.distributed.media_worker", method, model, folder / "2", backend, cache=folder / "cache-2"
    )
    assert done.returncode == 0, done.stderr[-9000:]
    media_worker.run(method, model, folder / "1", 1)


@pytest.mark.parametrize("backend", ["ddp", "zero2", "zero3", "fsdp2"])
def test_a_process_without_an_image_neither_hangs_nor_changes_the_step(backend, tmp_path):
    model = save_multimodal(tmp_path / "model", "llava")
    train_twice("DPO", backend, tmp_path)
    if backend == "zero3":
        for folder in (tmp_path / "1", model):
            AutoModelForImageTextToText.from_pretrained(folder).save_pretrained(folder, save_original_format=False)
    assert_same_run(tmp_path / "2", tmp_path / "1", model)


@pytest.mark.parametrize("method", ["DDPO", "AlignProp"])
def test_diffusion(method, tmp_path):
    tiny_pipeline().save_pretrained(tmp_path / "model")
    train_twice(method, "ddp", tmp_path)
    unets = (UNet2DConditionModel.from_pretrained(tmp_path / name / "unet") for name in ("2", "1", "model"))
    assert_same_update(*map(weights, unets), 1e-2)
    two, one = (metrics_in(tmp_path / name)[-1] for name in "21")
    assert two == pytest.approx(one, abs=1e-4)
