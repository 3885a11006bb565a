"""The memory that a run takes on one device: what to expect, and the least that it can be."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoConfig

from trl_ext.engine.logprobs import CPU_TILE, DEVICE_TILE, KEPT_LOGITS
from trl_ext.engine.recompute import bytes_per_layer, training_bytes
from trl_ext.models import loading
from trl_ext.models.trainable import in_decoder

GB = 1e9
LORA_RANK = 16
PROCESS = {"cpu": 0.85 * GB, "cuda": 0.8 * GB}  # the libraries, or the device's context
SLACK = {"cpu": 1.1, "cuda": 1.1}  # what the allocator holds and does not use
NF4_BYTES = 0.5625  # with a float32 scale for each 64 weights


@dataclass(frozen=True)
class Shape:
    config: Any
    weights: int
    in_layers: int  # the weights of the layers' linear maps, which quantisation packs
    adapter: int  # those of a LoRA on all of them
    surely_trained: int  # in full training: not frozen, and in no encoder that the rows may never reach
    targets: str = "all-linear"  # where a LoRA goes

    @classmethod
    def of(cls, name: str, trust_remote_code: bool = False) -> "Shape":
        """No weight is downloaded."""
        with loading.explaining("a config", name):
            config = AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)
            return cls.of_config(config, loading.language_model_loader(config), trust_remote_code)

    @classmethod
    def of_config(cls, config: Any, loader: Any, trust_remote_code: bool) -> "Shape":
        with torch.device("meta"):
            return cls.of_model(loader.from_config(config, trust_remote_code=trust_remote_code))

    @classmethod
    def of_model(cls, model: Any) -> "Shape":
        def count(weights: Iterable[Any]) -> int:
            return sum(getattr(weight, "ds_numel", weight.numel()) for weight in weights)

        head, config = model.get_output_embeddings(), model.config
        layers = [one for one in model.modules() if type(one).__name__ in ("Linear", "Conv1D") and one is not head]
        maps = [layer.weight for layer in layers]
        in_encoders = {weight for encoder in loading.encoders_of(model) for weight in encoder.parameters()}
        return cls(
            config,
            count(model.parameters()),
            count(maps),
            LORA_RANK * sum(sum(weight.shape) for weight in maps),
            count(weight for weight in model.parameters() if weight.requires_grad and weight not in in_encoders),
            in_decoder(model, "_proj") if loading.is_multimodal(config) else cls.targets,
        )


@dataclass(frozen=True)
class Setup:
    tuning: str  # full, lora or qlora
    zero_stage: int
    checkpointing: bool
    tokens: int  # in a pack
    float32_weights: bool = True


@dataclass(frozen=True)
class Work:
    device: str
    devices: int
    bf16: bool
    has_second_model: bool  # a reference that cannot be scored ahead
    generated_tokens: int  # held at once, with their prompts


@dataclass(frozen=True)
class Holding:
    """How a run holds its weights."""

    frozen_bytes: int  # for each weight
    trained_bytes: int
    backend: str  # plain, fsdp, zero1, zero2 or zero3
    offloads_weights: bool
    offloads_optimiser: bool
    tuning: str
    devices: int
    is_adamw: bool  # another optimiser's state is not counted


def least_memory(shape: Shape, holding: Holding) -> float:
    """In bytes. It leaves out all that is not certain, such as activations, an adapter and any second model."""
    trained = shape.surely_trained if holding.tuning == "full" else 0
    frozen = holding.frozen_bytes * (shape.weights - trained)
    weights = shape.weights / 2 if holding.tuning == "qlora" else frozen + holding.trained_bytes * trained
    if holding.backend.startswith("zero"):  # it has float32 copies, and may free gradients as they come
        state = (4 + 8 * holding.is_adamw) * trained / holding.devices
    else:
        state = training_bytes(holding.trained_bytes, holding.is_adamw) * trained
        if holding.backend == "fsdp":
            state /= holding.devices
        elif holding.devices > 1:
            state += holding.trained_bytes * trained  # DDP's buckets
    if holding.backend in ("zero3", "fsdp"):
        weights /= holding.devices
    return (0 if holding.offloads_weights else weights) + (0 if holding.offloads_optimiser else state)


def expected_memory(shape: Shape, setup: Setup, work: Work) -> dict[str, float]:
    """In bytes, by what takes them."""
    config, half = shape.config.get_text_config(decoder=True), 2 if work.bf16 else 4
    layers, trained = config.num_hidden_layers, shape.weights if setup.tuning == "full" else shape.adapter
    frozen = {"full": 0.0, "lora": half * shape.weights}.get(
        setup.tuning, NF4_BYTES * shape.in_layers + half * (shape.weights - shape.in_layers)
    )
    second = half * shape.weights * (work.has_second_model and setup.tuning == "full")
    if not setup.zero_stage:
        size = 4 if setup.float32_weights else 2
        casts = 2 if work.bf16 and setup.float32_weights else 0
        weights, state = frozen + second + (size + casts) * trained, float(training_bytes(size) * trained)
        state += size * trained * (work.devices > 1)  # DDP's buckets
    else:
        weights, state = frozen + second + half * trained, (12 + half) * trained / work.devices
        if setup.zero_stage == 3:  # a few layers and the head are whole at any time, and all while it generates
            whole = shape.weights if work.generated_tokens else 3 * shape.in_layers / layers
            weights = weights / work.devices + half * (whole + config.vocab_size * config.hidden_size)
    layer = bytes_per_layer(config, setup.tokens, setup.tokens, work.bf16)
    kept = 4 * layers * setup.tokens * config.hidden_size + 2 * layer if setup.checkpointing else layers * layer
    tile = min(setup.tokens * config.vocab_size, CPU_TILE if work.device == "cpu" else DEVICE_TILE)
    logits = half * min(KEPT_LOGITS, setup.tokens * config.vocab_size) + 12 * tile
    queries = getattr(config, "num_attention_heads", 0)  # a recurrent model has none
    heads = getattr(config, "num_key_value_heads", None) or queries
    head_size = getattr(config, "head_dim", None) or config.hidden_size // max(1, queries)
    keys = 2 * half * layers * heads * head_size * work.generated_tokens
    parts = {"weights": weights, "gradients and optimiser": state, "activations": max(kept + logits, keys)}
    return parts | {"overhead": PROCESS[work.device] + (SLACK[work.device] - 1) * sum(parts.values())}
