"""Read, write and identify a model's weights, also when ZeRO-3 has split them over the processes."""

import json
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import xxhash
from torch import Tensor, nn

Weights = dict[str, Tensor]

CRITIC = "critic"  # PPO keeps it as a submodule of the policy, so that every back end trains the two as one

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
    return any(hasattr(parameter, "ds_id") for parameter in model.parameters())


def policy_names(model: nn.Module) -> list[str]:
    return [name for name, _ in model.named_parameters() if not name.startswith(f"{CRITIC}.")]


def trainable_names(model: nn.Module) -> list[str]:
    return [name for name in policy_names(model) if model.get_parameter(name).requires_grad]


def read(model: nn.Module, names: Iterable[str], device: str | None = None) -> Weights:
    """Copies of the named weights."""
    weights = {}
    for name in names:
        with _whole(parameter := model.get_parameter(name)):
            weights[name] = parameter.detach().to(device, copy=True)
    return weights


def write(model: nn.Module, weights: Weights) -> None:
    for name, value in weights.items():
        with _whole(parameter := model.get_parameter(name), writing=True):
            parameter.data.copy_(value)


def fingerprint(model: Any, replaced: Weights | None = None) -> str:
    """Identifies the function that a model computes, as if `replaced` stood for those of its weights."""
    adapters = {name: config.to_dict() for name, config in getattr(model, "peft_config", {}).items()}
    settings = _essentials({"model": model.config.to_dict(), "adapters": adapters})
    digest = xxhash.xxh3_128(json.dumps(settings, sort_keys=True, default=str).encode())
    for name, tensor in model.state_dict(keep_vars=True).items():
        if isinstance(tensor, Tensor) and not name.startswith(f"{CRITIC}."):
            with _whole(tensor):
                values = (replaced or {}).get(name, tensor).detach().flatten()
                for part in values.split(2**24):
                    digest.update(part.cpu().to(torch.float32).numpy())
    return digest.hexdigest()


def _essentials(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _essentials(item) for key, item in value.items() if not str(key).endswith(INCIDENTAL)}
    return sorted(value) if isinstance(value, set) else value


def _whole(parameter: Tensor, writing: bool = False) -> AbstractContextManager[None]:
    if not hasattr(parameter, "ds_id"):
        return nullcontext()
    import deepspeed

    return deepspeed.zero.GatheredParameters([parameter], modifier_rank=0 if writing else None)
