"""The memory that a run takes on one device: what to expect, and the least that it can be."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoConfig

from trl_ext.engine.logprobs import CPU_TILE, DEVICE_TILE, KEPT_LOGITS
from trl_ext.engine.recompute import bytes_per_layer, training_bytes
from trl_ext.models import loading
from trl_ext.models.adapter_targets import broad_targets

GB = 1e9
LORA_RANK = 16
PROCESS = {"cpu": 1.1 * GB, "cuda": 0.8 * GB}  # the libraries and the heap's spare room, or the device's context
SLACK = {"cpu": 0.03, "cuda": 0.1}  # what the allocator holds and does not use, as a share of what it does
MAPPED = "files, while loading"
NF4_BYTES = 0.5625  # with a float32 scale for each 64 weights


@dataclass(frozen=True)
class Shape:
    """A model's parameter counts, from which its memory is estimated."""

    config: Any
    weights: int
    in_layers: int  # the weights of the layers' linear maps, which quantisation packs
    adapter: int  # the weights of a LoRA on all those linear maps
    surely_trained: int  # in full training: not frozen, and in no encoder that the rows may never reach
    targets: str  # where a LoRA goes

    @property
    def text_config(self) -> Any:
        return self.config.get_text_config(decoder=True)

    @classmethod
    def of(cls, name: str, trust_remote_code: bool = False) -> "Shape":
        """Count a model's parameters from its config, without downloading any weights."""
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
        layers = [
            module for module in model.modules() if type(module).__name__ in ("Linear", "Conv1D") and module is not head
        ]
        maps = [layer.weight for layer in layers]
        in_encoders = {weight for encoder in loading.encoders_of(model) for weight in encoder.parameters()}
        return cls(
            config,
            count(model.parameters()),
            count(maps),
            LORA_RANK * sum(sum(weight.shape) for weight in maps),
            count(weight for weight in model.parameters() if weight.requires_grad and weight not in in_encoders),
            broad_targets(model),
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

    @property
    def value_bytes(self) -> int:
        """In the dtype of the computation."""
        return 2 if self.bf16 else 4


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
    """A lower bound in bytes. It omits all that is uncertain, such as activations, an adapter or a second model."""
    trained = shape.surely_trained if holding.tuning == "full" else 0
    frozen = holding.frozen_bytes * (shape.weights - trained)
    weights = shape.weights / 2 if holding.tuning == "qlora" else frozen + holding.trained_bytes * trained
    if holding.backend.startswith("zero"):  # it has float32 copies, and may free gradients as they come
        state = (12 if holding.is_adamw else 4) * trained / holding.devices
    else:
        state = training_bytes(holding.trained_bytes, holding.is_adamw) * trained
        if holding.backend == "fsdp":
            state /= holding.devices
        elif holding.devices > 1:
            state += holding.trained_bytes * trained  # DDP's buckets
    if holding.backend in ("zero3", "fsdp"):
        weights /= holding.devices
    return (0 if holding.offloads_weights else weights) + (0 if holding.offloads_optimiser else state)


def expected_memory(shape: Shape, setup: Setup, work: Work, for_a_pass: float) -> dict[str, float]:
    """The expected bytes on one device, by category, given what one training pass holds beside the weights."""
    weights, state = _weights_and_state(shape, setup, work)
    if setup.tuning == "qlora":  # a layer is unpacked to be used
        for_a_pass += work.value_bytes * shape.in_layers / shape.text_config.num_hidden_layers
    activations = max(for_a_pass, _generation_bytes(shape.text_config, work))
    parts = {"weights": weights, "gradients and optimiser": state, "activations": activations}
    parts["overhead"] = PROCESS[work.device] + SLACK[work.device] * sum(parts.values())
    if work.device == "cpu" and (excess := _mapped_while_loading(shape, setup, work) - state - activations) > 0:
        parts[MAPPED] = excess
    return parts


def rough_pass_bytes(shape: Shape, setup: Setup, work: Work) -> float:
    """By a formula, for where a pass on fake tensors would take too long or cannot run."""
    config = shape.text_config
    layers, layer = config.num_hidden_layers, bytes_per_layer(config, setup.tokens, setup.tokens, work.bf16)
    kept = 4 * layers * setup.tokens * config.hidden_size + 2 * layer if setup.checkpointing else layers * layer
    tile = min(setup.tokens * config.vocab_size, CPU_TILE if work.device == "cpu" else DEVICE_TILE)
    logits = work.value_bytes * min(KEPT_LOGITS, setup.tokens * config.vocab_size) + 12 * tile
    is_cast = work.bf16 and setup.float32_weights and not setup.zero_stage
    return kept + logits + (2 * _trained(shape, setup) if is_cast else 0)


def _trained(shape: Shape, setup: Setup) -> int:
    return shape.weights if setup.tuning == "full" else shape.adapter


def _weights_and_state(shape: Shape, setup: Setup, work: Work) -> tuple[float, float]:
    config, value_bytes, trained = shape.text_config, work.value_bytes, _trained(shape, setup)
    if setup.tuning == "full":
        frozen = value_bytes * shape.weights if work.has_second_model else 0.0
    elif setup.tuning == "lora":
        frozen = value_bytes * shape.weights
    else:
        frozen = NF4_BYTES * shape.in_layers + value_bytes * (shape.weights - shape.in_layers)
    if not setup.zero_stage:
        size = 4 if setup.float32_weights else 2
        buckets = size * trained if work.devices > 1 else 0  # DDP's
        return frozen + size * trained, training_bytes(size) * trained + buckets
    weights = frozen + value_bytes * trained
    if setup.zero_stage == 3:  # a few layers and the head are whole at any time, and all while it generates
        whole = shape.weights if work.generated_tokens else 3 * shape.in_layers / config.num_hidden_layers
        weights = weights / work.devices + value_bytes * (whole + config.vocab_size * config.hidden_size)
    return weights, (12 + value_bytes) * trained / work.devices


def _generation_bytes(config: Any, work: Work) -> int:
    query_heads = getattr(config, "num_attention_heads", 0)  # a recurrent model has none
    key_heads = getattr(config, "num_key_value_heads", None) or query_heads
    head_size = getattr(config, "head_dim", None) or config.hidden_size // max(1, query_heads)
    return 2 * work.value_bytes * config.num_hidden_layers * key_heads * head_size * work.generated_tokens


def _mapped_while_loading(shape: Shape, setup: Setup, work: Work) -> int:
    """The weights' files stay in main memory until all their weights have been converted."""
    stored = (shape.config.dtype or torch.float32).itemsize
    is_converted = setup.tuning == "qlora" or stored != (4 if setup.tuning == "full" else work.value_bytes)
    return stored * shape.weights if is_converted else 0
