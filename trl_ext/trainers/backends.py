"""What DeepSpeed, FSDP and plain processes each need. Accelerate does the distributing."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from accelerate.utils import fsdp2_prepare_model, gather_object
from transformers import TrainingArguments

from trl_ext.engine import Engine
from trl_ext.engine.recompute import spare_bytes
from trl_ext.engine.sharding import is_fully_sharded
from trl_ext.errors import InputError, logger
from trl_ext.media.processing import MediaProcessor
from trl_ext.models.hollow import shard_from_first
from trl_ext.models.loading import is_multimodal
from trl_ext.models.trainable import raise_trainable_to_float32
from trl_ext.patching import patched


def wants_fsdp(args: TrainingArguments) -> bool:
    return bool(args.fsdp) or _is_set("ACCELERATE_USE_FSDP")


def fsdp_offloads(args: TrainingArguments) -> bool:
    return bool((args.fsdp_plugin_args or {}).get("cpu_offload")) or _is_set("FSDP_OFFLOAD_PARAMS")


def shards_on_loading(args: TrainingArguments) -> bool:
    """Accelerate must shard a model itself where FSDP is to leave some of its modules out."""
    return wants_fsdp(args) and not os.environ.get("FSDP_IGNORED_MODULES")


def loads_hollow(args: TrainingArguments) -> bool:
    """Whether this process is handed its shards, and so need not read a model's weights."""
    return shards_on_loading(args) and args.process_index > 0


def shard_policy(model: Any, accelerator: Any, args: TrainingArguments, raises_trainable: bool) -> None:
    """Left to Accelerate, each process would first hold the whole model in float32."""
    if not shards_on_loading(args):
        return
    if getattr(model, "is_quantized", False) and not is_fully_sharded(model):
        if raises_trainable:
            raise_trainable_to_float32(model)
        return
    if not is_fully_sharded(model):
        shard = partial(fsdp2_prepare_model, accelerator, model)
        shard_from_first(model, shard, raises_trainable, fsdp_offloads(args))
    accelerator.prepare = partial(_prepare_keeping_parameters, accelerator.prepare)


def _prepare_keeping_parameters(prepare: Callable[..., Any], *objects: Any, **options: Any) -> Any:
    """Accelerate's `prepare`, for a model that is sharded already, whose optimiser must keep its parameters.

    Accelerate looks them up again by their addresses. A weight with fewer rows than there are processes has empty
    shards, which all have one address, so one such weight would take the place of the others.
    """
    optimizers = [item for item in objects if isinstance(item, torch.optim.Optimizer)]
    before = [list(group["params"]) for optimizer in optimizers for group in optimizer.param_groups]
    prepared = prepare(*objects, **options)
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    for group, parameters in zip(groups, before, strict=True):
        group["params"] = parameters
    return prepared


def shard_frozen(model: Any, accelerator: Any, args: TrainingArguments) -> None:
    if shards_on_loading(args) and not (is_fully_sharded(model) or getattr(model, "is_quantized", False)):
        shard = partial(_shard_layers, model.requires_grad_(False), accelerator)
        shard_from_first(model, shard, False, fsdp_offloads(args))


def check_request(args: TrainingArguments) -> None:
    """Refuse what cannot work, before any model is loaded."""
    if args.parallelism_config or _is_set("ACCELERATE_USE_PARALLELISM_CONFIG"):
        raise InputError(
            "Context, sequence and tensor parallelism (`parallelism_config`) are not supported, as a tree's tokens "
            "stay on one device. Use DDP, DeepSpeed ZeRO or FSDP2."
        )
    if _is_set("ACCELERATE_USE_MEGATRON_LM"):
        raise InputError("Megatron-LM is not supported. Use DDP, DeepSpeed ZeRO or FSDP2.")
    if args.deepspeed_plugin is not None:
        _check_deepspeed(args.deepspeed_plugin.deepspeed_config)
    fsdp_version = (args.fsdp_plugin_args or {}).get("fsdp_version") if wants_fsdp(args) else 2
    if int(fsdp_version or os.environ.get("FSDP_VERSION", 1)) != 2:
        raise InputError("FSDP1 is not supported. Set `fsdp_version: 2`.")


def configure_request(args: TrainingArguments) -> None:
    """Turn off the features of FSDP that ours replace, in `fsdp_config` and where `accelerate launch` has set them."""
    if not wants_fsdp(args):
        return
    for name, instead in {
        "cpu_ram_efficient_loading": "The first process always loads the model and hands out its shards",
        "activation_checkpointing": "The model's own checkpointing is used, which keeps the names of its weights",
    }.items():
        if (args.fsdp_plugin_args or {}).pop(name, False) or _is_set(f"FSDP_{name.upper()}"):
            logger.info(f"{instead}, in place of FSDP's `{name}`.")
            args.activation_checkpointing |= name == "activation_checkpointing"
        os.environ[f"FSDP_{name.upper()}"] = "false"


def check_in_use(args: TrainingArguments, accelerator: Any) -> None:
    """Accelerate falls back to other back ends without a word."""
    if args.n_gpu > 1:
        raise InputError("Several GPUs are visible. Use them with `accelerate launch`, or set CUDA_VISIBLE_DEVICES.")
    if wants_fsdp(args) and not accelerator.is_fsdp2:
        raise InputError("`fsdp` needs several processes on GPUs, and would not shard here. Use DDP or DeepSpeed ZeRO.")
    if args.deepspeed_plugin is not None and accelerator.state.deepspeed_plugin is None:
        raise InputError("DeepSpeed is asked for, and Accelerate has not started it. Use `accelerate launch`.")


def configure(args: TrainingArguments, accelerator: Any, has_adapter: bool) -> None:
    if accelerator.is_fsdp2 and has_adapter:  # Accelerate cannot load all of an adapter's shards again
        logger.info("An adapter's checkpoints are saved whole, whatever FSDP's `state_dict_type`.")
        plugin = accelerator.state.fsdp_plugin
        plugin.state_dict_config = plugin.optim_state_dict_config = None
        plugin.set_state_dict_type("FULL_STATE_DICT")
    if args.fp16 and args.device.type == "cpu" and args.deepspeed_plugin is None:
        accelerator.native_amp, accelerator.scaler = True, torch.amp.GradScaler("cpu")  # it has none for a CPU


def autocast_dtype(model: Any, accelerator: Any) -> torch.dtype | None:
    if accelerator.state.deepspeed_plugin is not None:
        return None
    if accelerator.mixed_precision in ("bf16", "fp16"):
        return torch.bfloat16 if accelerator.mixed_precision == "bf16" else torch.float16
    # Frozen half-precision weights beside float32 trainable ones can only run together under autocast.
    dtypes = {parameter.dtype for parameter in model.parameters()}
    return next(iter(dtypes & {torch.bfloat16, torch.float16}), None) if torch.float32 in dtypes else None


def is_zero3(accelerator: Any) -> bool:
    return _zero_stage(accelerator) == 3


def spare_memory(model: Any, device: torch.device, accelerator: Any) -> int:
    """The least that any process has for activations. All call this together."""
    return min(gather_object([spare_bytes(model, device, accelerator.num_processes, _zero_stage(accelerator))]))


def describe(accelerator: Any) -> dict[str, Any]:
    plugin, processes = accelerator.state.deepspeed_plugin, accelerator.num_processes
    plain = "fsdp2" if accelerator.is_fsdp2 else "ddp" if processes > 1 else "none"
    return {"name": plain if plugin is None else f"zero{plugin.zero_stage}", "processes": processes}


def frozen_engine(model: Any, accelerator: Any, autocast: torch.dtype | None, media: MediaProcessor | None) -> Engine:
    """For a second model, which all processes run together. It is sharded as the first one is."""
    if accelerator.state.deepspeed_plugin is not None:
        from trl.models import prepare_deepspeed

        return Engine(model, prepare_deepspeed(model, accelerator), autocast, media, trains=False)
    if accelerator.is_fsdp2:
        _shard_layers(model.requires_grad_(False), accelerator)
    elif not hasattr(model, "hf_device_map"):
        model.to(accelerator.device)
    return Engine(model, None, autocast, media, trains=False)


def saving_whole(wrapped: Any, accelerator: Any) -> AbstractContextManager[None]:
    """Inside, `Trainer` saves one whole model. Some settings make it save shards, or nothing."""
    if accelerator.is_fsdp2:
        return patched(accelerator.state.fsdp_plugin, "state_dict_type", "FULL_STATE_DICT")
    if hasattr(wrapped, "zero_gather_16bit_weights_on_model_save"):
        return patched(wrapped, "zero_gather_16bit_weights_on_model_save", lambda: True)
    return nullcontext()


@contextmanager
def loading_optimizer(optimizer: Any, accelerator: Any) -> Iterator[None]:
    """For a whole FSDP checkpoint, torch looks for the device in the optimiser's state, and plain SGD has none."""
    is_whole = accelerator.is_fsdp2 and accelerator.state.fsdp_plugin.state_dict_type.name == "FULL_STATE_DICT"
    if not is_whole or not isinstance(optimizer.optimizer, torch.optim.SGD) or optimizer.defaults["momentum"]:
        yield
        return
    weight = next(weight for group in optimizer.param_groups for weight in group["params"])
    optimizer.state[weight] = {"placeholder": torch.zeros(1, device=accelerator.device)}
    try:
        yield
    finally:
        optimizer.state.clear()


def _shard_layers(model: Any, accelerator: Any) -> None:
    """The embeddings and the head stay gathered, since a teacher's head is called apart from the rest."""
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    if is_fully_sharded(model):
        return
    plugin = accelerator.state.fsdp_plugin
    options = {
        "mp_policy": plugin.mixed_precision_policy or MixedPrecisionPolicy(),
        "offload_policy": plugin.cpu_offload,
    }
    decoder = model.get_decoder() if is_multimodal(model.config) else model
    for stack in [module for module in decoder.modules() if isinstance(module, torch.nn.ModuleList)][:1]:
        for layer in stack:
            fully_shard(layer, **options)
    fully_shard(model, reshard_after_forward=False, **options)


def _check_deepspeed(config: dict[str, Any]) -> None:
    if not config.get("zero_optimization", {}).get("stage"):
        raise InputError("ZeRO stage 0 would apply gradients that are not finite. Use stage 1, 2 or 3, or plain DDP.")
    if config.get("tensor_parallel", {}).get("autotp_size", 0) > 1 or config.get("sequence_parallel_size", 1) > 1:
        raise InputError("DeepSpeed's tensor and sequence parallelism are not supported. Use ZeRO alone.")


def _zero_stage(accelerator: Any) -> int:
    plugin = accelerator.state.deepspeed_plugin
    return plugin.zero_stage if plugin else 0


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("true", "1")
