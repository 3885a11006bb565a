"""What vLLM is given: weights a layer at a time, and limits that fit the run. tests/vllm has the real one."""

import pytest
import torch
from datasets import IterableDataset
from safetensors.torch import load_file
from torch.multiprocessing.reductions import StorageWeakRef

from tests.media.models import tiny_multimodal
from tests.text import make_rows
from tests.tiny import tiny_model
from tests.training import build
from trl_ext.generation.interface import Generator
from trl_ext.generation.vllm.export import BaseWeights
from trl_ext.generation.vllm.sizing import FIT_TO_MEMORY, engine_limits
from trl_ext.trainers.learner import sampler


@pytest.mark.parametrize("name", ["llama", "qwen3_moe", "phimoe", "gpt_oss", "lfm2", "smolvlm"])
def test_the_layers_add_up_to_a_saved_checkpoint(name, tmp_path):
    model = tiny_multimodal(name)[0] if name == "smolvlm" else tiny_model(name, tie_word_embeddings=False)
    model.save_pretrained(tmp_path)
    sent = {key: value for layer in BaseWeights(model, torch.float32) for key, value in layer.items()}
    torch.testing.assert_close(sent, load_file(tmp_path / "model.safetensors"), rtol=0, atol=0)


def test_only_a_layer_is_held_at_a_time_and_none_leaves_its_device():
    model, storages = tiny_model("llama", num_hidden_layers=8).to("meta"), []
    for layer in BaseWeights(model, torch.bfloat16):
        assert {(value.device.type, value.dtype) for value in layer.values() if value.ndim > 1} == {
            ("meta", torch.bfloat16)
        }
        assert all(storage.expired() for storage in storages)
        storages += [StorageWeakRef(value.untyped_storage()) for value in layer.values()]
        assert len(layer) <= 9
    assert len(storages) == len(model.state_dict())


@pytest.fixture
def limits_of(tmp_path, monkeypatch):
    """By default, for a model with the context of Llama 3.1."""
    demands = []
    monkeypatch.setattr(sampler, "open_vllm", lambda *given, **_: demands.append(given[6]) or Generator())

    def limits_of(name="llama", context=131072, **options):
        model = tiny_model(name, max_position_embeddings=context)
        args = build("GRPO", tmp_path, model=model, use_vllm=True, **options).args
        return engine_limits(demands.pop(), model.config, args.vllm_max_model_length)

    return limits_of


def test_a_colocated_engine_is_as_large_as_the_run_needs(limits_of):
    sizes = {"per_device_train_batch_size": 32, "per_device_eval_batch_size": 1}
    assert limits_of(**sizes) == {"max_model_len": 4096, "max_num_seqs": 32, "max_num_batched_tokens": 4096}
    assert limits_of(per_device_train_batch_size=4096, rows=make_rows("prompt", 1) * 2048)["max_num_seqs"] == 512
    assert limits_of(max_completion_length=4096)["max_model_len"] == 8192
    assert limits_of(eval_dataset=[{"prompt": "a " * 5000}])["max_model_len"] > 5000
    assert limits_of(max_length=300)["max_model_len"] == 300
    assert limits_of(vllm_max_model_length=9000)["max_model_len"] == 9000


def test_the_limit_never_passes_the_models_context_or_changes_its_frequencies(limits_of):
    assert limits_of(context=2048)["max_model_len"] == 2048
    assert limits_of(context=2048, max_length=8192)["max_model_len"] == FIT_TO_MEMORY
    assert limits_of("phi3/longrope")["max_model_len"] == FIT_TO_MEMORY  # which vLLM takes as the original context
    assert limits_of("phi3/longrope", vllm_max_model_length=9000)["max_model_len"] == 9000


def test_unknown_prompts_get_what_memory_allows(limits_of):
    stream = {"rows": IterableDataset.from_generator(lambda: iter(make_rows("prompt", 8))), "max_steps": 1}
    assert limits_of(**stream)["max_model_len"] == FIT_TO_MEMORY
    assert limits_of(**stream, max_length=300)["max_model_len"] == 300
