"""Refuse a run that cannot fit, before its model is loaded or its data is read."""

import psutil
import torch

from trl_ext.errors import DoesNotFit
from trl_ext.models.devices import total_memory
from trl_ext.models.memory import GB, Holding, least_memory
from trl_ext.trainers import backends
from trl_ext.trainers.config import BaseConfig
from trl_ext.trainers.precision import Precision, Wanted


def require_room(args: BaseConfig, wanted: Wanted, precision: Precision) -> None:
    """Only weights, gradients and AdamW's state are counted, so that no run which might fit is refused."""
    is_cpu = args.device.type == "cpu"
    room = total_memory(args.device)
    if wanted.shape is None or (room is None and not is_cpu):
        return
    holding = _holding(args, wanted, precision)
    needed = least_memory(wanted.shape, holding)
    if room is None:
        room = psutil.virtual_memory().total + psutil.swap_memory().total
        needed = 0 if wanted.has_adapter else needed  # frozen weights may be read from their file as they are needed
    if needed > room:
        what = "An adapter on" if wanted.has_adapter else "Full training of"
        raise DoesNotFit(
            f"{what} {wanted.shape.weights / 1e9:.1f}B parameters needs at least {needed / GB:.1f} GB on each device "
            f"before any activations, and there are {room / GB:.1f} GB. {_cures(args, wanted, holding)}"
        )


def _holding(args: BaseConfig, wanted: Wanted, precision: Precision) -> Holding:
    loaded = (wanted.dtype or getattr(torch, precision.dtype or "float32")).itemsize
    trained = 4 if precision.float32_weights else loaded
    tuning = "qlora" if wanted.is_quantised else "lora" if wanted.has_adapter else "full"
    common = {"tuning": tuning, "devices": args.world_size, "is_adamw": wanted.optimiser is torch.optim.AdamW}
    if plugin := args.deepspeed_plugin:
        zero = plugin.deepspeed_config["zero_optimization"]
        offloads = [
            (zero.get(f"offload_{part}") or {}).get("device", "none") != "none" for part in ("param", "optimizer")
        ]
        common["is_adamw"] &= "optimizer" not in plugin.deepspeed_config
        return Holding(2, 2, f"zero{plugin.zero_stage}", *offloads, **common)
    if backends.wants_fsdp(args):
        is_offloaded = backends.fsdp_offloads(args)
        return Holding(loaded, trained, "fsdp", is_offloaded, is_offloaded, **common)
    return Holding(loaded, trained, "plain", False, False, **common)


def _cures(args: BaseConfig, wanted: Wanted, holding: Holding) -> str:
    cures = []
    is_in_float32 = (holding.frozen_bytes if wanted.has_adapter else holding.trained_bytes) == 4
    if is_in_float32 and holding.backend == "plain" and not wanted.is_quantised:
        if wanted.has_adapter:
            cures.append("load the model in half precision (`--dtype`)")
        elif args.mixed_precision == "bf16":
            cures.append("keep the weights in bf16 (`--dtype bfloat16 --no_float32_weights`)")
    if not wanted.has_adapter:
        cures.append("train an adapter (`--use_peft`)")
        if holding.is_adamw and holding.backend == "plain":
            cures.append("use `--optim adamw_bnb_8bit`")
    elif not wanted.is_quantised:
        cures.append("quantise it (`--load_in_4bit`)")
    is_sharded = holding.backend in ("zero3", "fsdp")
    cures.append("offload or use more devices" if is_sharded else "shard it over several GPUs with FSDP2 or ZeRO-3")
    return f"To make it fit: {'; or '.join(cures)}. `trl-ext plan` finds a setting that does."
