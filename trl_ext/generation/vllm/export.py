"""Turn a model in training into what vLLM loads: a checkpoint's tensors, or a LoRA adapter's folder."""

import copy
import re
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from trl_ext.errors import InputError, import_extra
from trl_ext.models import weights
from trl_ext.models.loading import has_adapter, is_multimodal
from trl_ext.models.weights import CRITIC, Weights

PEFT_PREFIX = "base_model.model."
LORA_MATRIX = re.compile(r"(.*\.lora_[AB])\.([^.]+)\.weight")  # the second group is the adapter's name
# Each trains weights that vLLM has no place for, or changes what the two matrices mean.
BEYOND_LORA = (
    "use_dora",
    "modules_to_save",
    "trainable_token_indices",
    "target_parameters",
    "lora_bias",
    "layer_replication",
    "use_qalora",
    "use_bdlora",
    "arrow_config",
)


def check_model(model: Any) -> None:
    if model.config.is_encoder_decoder:
        raise InputError("vLLM generation needs a decoder-only model. Set `use_vllm=False`.")
    if getattr(model, "quantization_method", None) not in (None, "bitsandbytes"):
        raise InputError("Of quantised weights, only bitsandbytes' can be sent to vLLM. Set `use_vllm=False`.")
    if has_adapter(model):
        _check_adapter(model)


def check_device(model: Any, device_type: str | None) -> None:
    """On a CPU, vLLM packs experts for its kernels at start-up alone, and misreads any that it loads later."""
    if device_type == "cpu" and any(".experts." in name for name, _ in model.named_parameters()):
        raise InputError("On a CPU, vLLM cannot take new weights for a mixture of experts. Set `use_vllm=False`.")


def _check_adapter(model: Any) -> None:
    """Refuse adapter features that vLLM would silently skip, which would make it sample from another policy."""
    fix = "Use plain LoRA, train all weights, or set `use_vllm=False`."
    if not hasattr(model, "get_base_model") or len(model.active_adapters) != 1:
        raise InputError("With vLLM, a model with an adapter must be a `PeftModel` with one active adapter.")
    config = model.active_peft_config
    if config.peft_type != "LORA":
        raise InputError(f"vLLM cannot load an adapter made by {type(config).__name__}. {fix}")
    for name in BEYOND_LORA:
        if getattr(config, name, None):
            raise InputError(f"vLLM cannot load an adapter with `{name}`. {fix}")
    for name in weights.trainable_names(model):
        if not LORA_MATRIX.fullmatch(name):
            raise InputError(f"Only the LoRA matrices of linear layers reach vLLM, and `{name}` is trained too. {fix}")
    if is_multimodal(model.config):
        text = set(model.get_decoder().parameters()) | set(model.get_output_embeddings().parameters())
        if any(weight.requires_grad and weight not in text for weight in model.parameters()):
            raise InputError(
                "vLLM applies an adapter to the language model alone, and this one reaches an encoder or its "
                "projection. Set `freeze_encoders`, and leave the projection out of `target_modules`."
            )


def adapter_rank(model: Any) -> int:
    config = model.active_peft_config
    return max([config.r, *(config.rank_pattern or {}).values()])


def gather_adapter(model: Any) -> Weights:
    """All processes call this together."""
    found = filter(None, map(LORA_MATRIX.fullmatch, weights.policy_names(model)))
    saved_as = {match[0]: f"{match[1]}.weight" for match in found if match[2] == model.active_adapter}
    return {saved_as[name]: value for name, value in weights.read(model, saved_as, "cpu").items()}


class BaseWeights:
    """All weights but the adapter's, as a checkpoint has them: unquantised, and under its names.

    They come a layer at a time, on the model's device, and can be read once. Under ZeRO-3 and FSDP a layer is gathered
    by all processes, so each must call `finish`, whether it has read all layers, some or none.
    """

    def __init__(self, model: Any, dtype: torch.dtype) -> None:
        self._model, self._dtype, self._has_adapter = model, dtype, has_adapter(model)
        # A tied head comes under its own name too: vLLM on a CPU keeps a packed copy of it, which would go stale.
        self._parameters = dict(model.named_parameters(remove_duplicate=False))
        self._buffers = dict(model.named_buffers())
        names = filter(self._is_base, model.state_dict())
        self._remaining = deque(list(layer) for _, layer in groupby(names, weights.layer_of))
        self._failure: Exception | None = None

    def __iter__(self) -> Iterator[Weights]:
        plain = self._model.get_base_model() if self._has_adapter else self._model
        while self._remaining:
            # transformers renames and fuses some weights as it loads them (experts, for one), always within a layer.
            yield revert_weight_conversion(plain, self._converted(self._gather_next()))

    def finish(self) -> None:
        """Take part in the remaining gathers. If one has failed here, the processes are out of step, so this raises."""
        if self._failure:
            raise self._failure
        while self._remaining and weights.is_partitioned(self._model):
            self._gather_next()

    def _is_base(self, name: str) -> bool:
        is_added = name.startswith(f"{CRITIC}.") or (self._has_adapter and ".lora_" in name)
        return not is_added and (name in self._parameters or name in self._buffers)

    def _gather_next(self) -> Weights:
        names = self._remaining.popleft()
        try:
            gathered = weights.read(self._model, [name for name in names if name in self._parameters])
        except Exception as error:
            self._failure = error
            raise
        return gathered | {name: self._buffers[name] for name in names if name not in gathered}

    def _converted(self, gathered: Weights) -> Weights:
        converted = {}
        for name in list(gathered):
            module = self._model.get_submodule(name.rpartition(".")[0])
            value = _unquantised(module, self._parameters.get(name), gathered.pop(name))
            # Vectors are small, and vLLM holds some of them in float32 whatever its dtype.
            is_matrix = value.is_floating_point() and value.ndim > 1
            plain_name = name.removeprefix(PEFT_PREFIX).replace(".base_layer.", ".") if self._has_adapter else name
            converted[plain_name] = value.to(self._dtype) if is_matrix else value
        return converted


def _unquantised(module: Any, parameter: Any, value: Tensor) -> Tensor:
    """Dequantise a weight. Unlike the original checkpoint, this has the rounding errors that the adapter trains on."""
    if getattr(parameter, "quant_state", None) is not None:
        return import_extra("bitsandbytes.functional", "quantization").dequantize_4bit(value, parameter.quant_state)
    if hasattr(parameter, "SCB"):
        scales = module.state.SCB if parameter.SCB is None else parameter.SCB  # the first forward pass moves them
        return import_extra("bitsandbytes.functional", "quantization").int8_vectorwise_dequant(value, scales)
    return value


def save_base(layers: Iterable[Weights], folder: Path) -> None:
    for number, layer in enumerate(layers):
        _save(layer, folder / f"model-{number:05}.safetensors")


def save_adapter(model: Any, gathered: Weights, folder: Path) -> None:
    _save(gathered, folder / "adapter_model.safetensors")
    config = copy.deepcopy(model.active_peft_config)
    config.init_lora_weights = True  # vLLM refuses PiSSA and its kin, which change the base; it has that base
    config.save_pretrained(str(folder))


def _save(tensors: Weights, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file({name: value.contiguous() for name, value in tensors.items()}, path, {"format": "pt"})
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors makes it private, and a server may be another user's
