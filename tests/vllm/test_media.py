"""Images and audio through a real vLLM."""

import pytest
from peft import LoraConfig

from tests.media.models import media_rows, save_multimodal
from tests.training import SETTINGS, logged, low_tokens
from tests.vllm.comparing import GAP
from tests.vllm.servers import SIZES, real_server, run_beside_vllm
from trl_ext import GRPOConfig, GRPOTrainer

pytestmark = pytest.mark.vllm


@pytest.mark.parametrize(("family", "sizes"), [("smolvlm", {}), ("qwen_audio", {"seconds": 30})])
def test_a_server_samples_what_the_trainer_scores(family, sizes, tmp_path):
    """vLLM takes no other length of clip, and needs torchvision for the other families."""
    model = save_multimodal(tmp_path / "model", family, **SIZES | sizes, num_attention_heads=2)
    has_lora = family == "smolvlm"  # vLLM has none for the other
    with real_server(model, "--dtype=float32", "--enable-scale-out", *["--enable-lora"] * has_lora) as server:
        for name, adapter in [("full", None), *[("lora", LoraConfig())] * has_lora]:
            options = {"use_vllm": True, "vllm_mode": "server", "vllm_server_base_url": server.url}
            options |= {"max_completion_length": 4, "per_device_train_batch_size": 32, "max_steps": 3}
            config = GRPOConfig(str(tmp_path / name), **SETTINGS | options)
            trainer = GRPOTrainer(model, low_tokens, config, media_rows(family), peft_config=adapter)
            trainer.train()
            assert max(logged(trainer, GAP)) < 0.01


def test_colocated_outputs_depend_on_the_image_as_the_models_do(tmp_path):
    """The older transformers of vLLM's environment misnames Qwen2-Audio's weights."""
    run_beside_vllm("colocated", "smolvlm", tmp_path / "run")
