"""A model's weights without its adapter: check whether they still equal its files, and save them if not.

If the model is sharded, all processes call each function together.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from trl_ext.engine.sharding import reshard
from trl_ext.errors import import_extra
from trl_ext.models import weights
from trl_ext.models.weights import CRITIC, Weights
from trl_ext.patching import patched


def are_in(model: Any, folder: Path) -> bool:
    """Whether the base weights equal those in `folder`. Merging or training changes them, but not `name_or_path`."""
    plain = _without_adapter(model)
    matches: list[bool] = []
    unknown = 0
    with ExitStack() as stack:
        files = [stack.enter_context(safe_open(path, "pt")) for path in folder.glob("model*.safetensors")]
        prefix = f"{plain.base_model_prefix}."  # a checkpoint may lack it
        stored = {name.removeprefix(prefix): (file, name) for file in files for name in file.offset_keys()}
        for layer in _layers(model):
            for name, live in revert_weight_conversion(plain, layer).items():
                if name.removeprefix(prefix) in stored:
                    file, key = stored[name.removeprefix(prefix)]
                    matches.append(_is_loaded_from(live, file.get_tensor(key), is_frozen=plain is not model))
                elif isinstance(live, torch.nn.Parameter) or not getattr(plain, "is_quantized", False):
                    unknown += 1  # a tied or a new head
    return all(matches) and len(matches) > unknown


def save(model: Any, folder: Path | None) -> None:
    """Save the base weights. Processes that only help to gather them pass `None` as the folder."""
    plain = _without_adapter(model)
    tensors: dict[str, Any] = {}
    for layer in _layers(model):
        if folder:
            tensors |= {name: tensor.data for name, tensor in layer.items()}
    if folder:
        with patched(plain, "state_dict", lambda: tensors):  # a quantised model would ignore it as an argument
            plain.save_pretrained(folder)


def _without_adapter(model: Any) -> Any:
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def _layers(model: Any) -> Iterator[Weights]:
    """The weights, a layer at a time, named as without an adapter. transformers fuses weights only within a layer."""
    reshard(model)
    plain = _without_adapter(model)
    with patched(plain, "state_dict", partial(plain.state_dict, keep_vars=True)):  # or ZeRO-3's could not be gathered
        if plain is model:
            tensors = plain.state_dict()
        else:
            tensors = import_extra("peft", "peft").get_base_model_state_dict(model)
    names = [name for name in tensors if isinstance(tensors[name], Tensor) and not name.startswith(f"{CRITIC}.")]
    for _, layer in groupby(names, weights.layer_of):
        yield {name: _whole(tensors[name]) if weights.is_partitioned(model) else tensors[name] for name in layer}


def _whole(tensor: Tensor) -> Tensor:
    with weights.gathered(tensor) as whole:
        return whole.to("cpu", copy=True)


def _is_loaded_from(live: Tensor, stored: Tensor, is_frozen: bool) -> bool:
    if state := getattr(live, "quant_state", None):
        if stored.shape == state.shape:
            quantize = import_extra("bitsandbytes.functional", "quantization").quantize_4bit
            unpacked = stored.to(live.device, state.dtype)
            stored, _ = quantize(unpacked, blocksize=state.blocksize, quant_type=state.quant_type)
        return torch.equal(live.data.view(torch.uint8).flatten().cpu(), stored.view(torch.uint8).flatten().cpu())
    if live.dtype.itemsize == 1 or stored.dtype.itemsize == 1:  # other quantised forms are left to `outputs.check`
        return True
    live = live.detach().cpu()
    if is_frozen:
        return torch.equal(live, stored.to(live.dtype))
    # Weights that train may have been loaded in half precision and raised, or been given rows for new tokens.
    live = live[: len(stored)] if live.ndim else live
    halves = (torch.bfloat16, torch.float16)
    return any(torch.equal(live, stored.to(dtype).to(live.dtype)) for dtype in (live.dtype, *halves))
