"""Read, write and identify a model's weights, also when ZeRO-3 or FSDP has split them over the processes."""

import json
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import xxhash
from torch import Tensor, nn

from trl_ext.engine.sharding import is_fully_sharded, is_shard, reshard

Weights = dict[str, Tensor]

CRITIC = "critic"  # PPO keeps it as a submodule of the policy, so that every back end trains the two as one

REPLACED = ".original_module."  # PEFT keeps a module that it has replaced by a trained copy, unused

IN_A_LAYER = re.compile(r".*?\.\d+\.")
ADAPTER_SHAPE_FIELDS = (
    "peft_type",
    "r",
    "lora_alpha",
    "use_dora",
    "use_rslora",
    "rank_pattern",
    "alpha_pattern",
    "target_modules",
)
# Config entries that saving, loading or the trainer change, and that no log-probability depends on.
INCIDENTAL = (
    "_name_or_path",
    "_version",
    "_token_id",
    "use_cache",
    "architectures",
    "dtype",
    "inference_mode",
    "auto_mapping",
)


def is_partitioned(model: nn.Module) -> bool:
    return is_fully_sharded(model) or any(hasattr(parameter, "ds_id") for parameter in model.parameters())


def policy_names(model: nn.Module) -> list[str]:
    return [name for name, _ in model.named_parameters() if not name.startswith(f"{CRITIC}.")]


def trainable_names(model: nn.Module) -> list[str]:
    names = set(policy_names(model))
    return [name for name, weight in model.named_parameters() if weight.requires_grad and name in names]


def read(model: nn.Module, names: Iterable[str], device: str | None = None) -> Weights:
    """Copies of the named weights."""
    reshard(model)
    weights = {}
    for name in names:
        with gathered(model.get_parameter(name)) as whole:
            weights[name] = whole.to(device, copy=True)
    return weights


def write(model: nn.Module, weights: Weights) -> None:
    reshard(model)
    for name, value in weights.items():
        parameter: Any = model.get_parameter(name)
        if is_shard(parameter):
            from torch.distributed.tensor import distribute_tensor

            shard = distribute_tensor(value, parameter.device_mesh, parameter.placements, src_data_rank=None)
            parameter.detach().to_local().copy_(shard.to_local())
        else:
            with gathered(parameter, writing=True) as whole:
                whole.copy_(value)


def identifying(model: Any) -> Weights:
    """The tensors that decide what the policy computes."""
    tensors = model.state_dict(keep_vars=True).items()
    return {
        name: tensor
        for name, tensor in tensors
        if isinstance(tensor, Tensor) and not name.startswith(f"{CRITIC}.") and REPLACED not in name
    }


def fingerprint(model: Any, left_out: Collection[str] = ()) -> str:
    """Identifies a model's weights, with no help from other processes. Stored files hold it, so it cannot change."""
    digest = xxhash.xxh3_128()
    for name, tensor in identifying(model).items():
        if name not in left_out:
            with gathered(tensor) as whole:
                add_to_hash(digest, whole)
    return digest.hexdigest()


def layer_of(name: str) -> str | None:
    """The layer's prefix, such as `model.layers.3.`, or `None` for a weight outside the layers, such as the head."""
    match = IN_A_LAYER.match(name)
    return match[0] if match else None


def add_to_hash(digest: Any, tensor: Tensor) -> None:
    """Hash the values as float32. They reach the CPU in their own dtype, and are converted in cache-sized pieces."""
    for part in tensor.flatten().split(2**24):
        for piece in part.cpu().split(2**15):
            digest.update(piece.to(torch.float32).numpy())


def describe_adapter(model: Any) -> dict[str, Any]:
    """What an adapter's checkpoint takes for granted besides the base's weights."""
    config = _essentials(next(iter(model.peft_config.values())).to_dict())
    return {f"adapter.{name}": config[name] for name in ADAPTER_SHAPE_FIELDS if name in config}


def settings(model: Any) -> str:
    """The model's and the adapters' configs as JSON, without the entries that do not affect its outputs."""
    adapters = {name: config.to_dict() for name, config in getattr(model, "peft_config", {}).items()}
    return json.dumps(_essentials({"model": model.config.to_dict(), "adapters": adapters}), sort_keys=True, default=str)


def _essentials(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _essentials(item) for key, item in value.items() if not str(key).endswith(INCIDENTAL)}
    return sorted(value) if isinstance(value, set) else value


@contextmanager
def gathered(parameter: Any, writing: bool = False) -> Iterator[Tensor]:
    """The whole of a weight. If it is sharded, all processes enter this together."""
    if hasattr(parameter, "ds_id"):
        import deepspeed

        with deepspeed.zero.GatheredParameters([parameter], modifier_rank=0 if writing else None):
            yield parameter.data
    elif is_shard(parameter):  # an offloaded one must be on the device of its collectives
        yield parameter.detach().to(parameter.device_mesh.device_type).full_tensor()
    else:
        yield parameter.data
