"""Which dtype a run's weights are held in."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from transformers import Trainer

from trl_ext.errors import logger
from trl_ext.models import loading, memory, trainable
from trl_ext.models.devices import total_memory
from trl_ext.step.half.updates import can_update_bf16
from trl_ext.trainers import backends
from trl_ext.trainers.config import BaseConfig

HALF = {"bf16": "bfloat16", "fp16": "float16"}
FLOAT32_SHARE = 0.7  # of the memory. The rest is for longer rows, a reference, a teacher or a reward model.
OF_FORMAT_1 = {"dtype": "float32", "float32_weights": True}  # such checkpoints do not say


@dataclass
class Precision:
    dtype: str | None  # that models are loaded in, where the user has named none
    float32_weights: bool  # whether trainable weights are raised to float32

    @classmethod
    def choose(cls, args: BaseConfig, wanted: "Wanted") -> "Precision":
        float32_weights = args.float32_weights
        if float32_weights is None:
            float32_weights = not _prefers_bf16(args, wanted)
        if wanted.dtype is not None:
            return cls(None, float32_weights)
        half = HALF.get(args.mixed_precision)
        if not half or wanted.needs_float32_base:
            return cls("float32", float32_weights)
        if plugin := args.deepspeed_plugin:  # ZeRO-3 loads shards, in its own dtype
            is_cast = plugin.deepspeed_config.get(args.mixed_precision, {}).get("enabled") and plugin.zero_stage < 3
            return cls(half if is_cast else "float32", float32_weights)
        is_half = wanted.has_adapter or (half == "bfloat16" and not (float32_weights or backends.wants_fsdp(args)))
        return cls(half if is_half else "float32", float32_weights)

    def state_dict(self) -> dict[str, Any]:
        return {"dtype": self.dtype, "float32_weights": self.float32_weights}

    def resume(
        self, args: BaseConfig, state: dict[str, Any], model: Any, loaders: Mapping[Any, Callable[[str], Any]]
    ) -> None:
        """Go on in a checkpoint's precision, wherever the user has left the choice open.

        `loaders` has, for each model that was loaded in `dtype`, a way to load it again in another.
        """
        if self.dtype and state["dtype"] and self.dtype != state["dtype"]:
            self.dtype = state["dtype"]
            logger.info(f"Loading the weights in {self.dtype}, as the checkpoint's run did.")
            for loaded, load in loaders.items():
                trainable.take_weights(loaded, load(state["dtype"]))
        if args.float32_weights is None:
            self.float32_weights = state["float32_weights"]
            if not self.float32_weights and state["dtype"] is None and not loading.has_adapter(model):
                trainable.lower_raised_weights(model)
        if self.float32_weights and args.deepspeed_plugin is None:
            trainable.raise_trainable_to_float32(model)


@dataclass(frozen=True)
class Wanted:
    """What is known of a run's model before it is loaded."""

    shape: memory.Shape | None
    dtype: torch.dtype | None  # as it is loaded already, or as the user asks for it
    has_adapter: bool
    is_quantised: bool
    needs_float32_base: bool  # something is computed from the weights as they are loaded
    optimiser: Any  # its class, if that is known


def optimiser_class(args: BaseConfig, instance: Any, class_and_options: Any) -> Any:
    if instance is not None or class_and_options:
        return class_and_options[0] if instance is None else type(instance)
    try:
        return Trainer.get_optimizer_cls_and_kwargs(args)[0]
    except (ImportError, ValueError):  # it needs the model; or it is missing, which `Trainer` will say
        return None


def _prefers_bf16(args: BaseConfig, wanted: Wanted) -> bool:
    """Adapters are small, and DeepSpeed and FSDP spread their float32 weights over the processes."""
    is_plain = args.deepspeed_plugin is None and not backends.wants_fsdp(args)
    is_possible = is_plain and args.mixed_precision == "bf16" and can_update_bf16(wanted.optimiser)
    room = total_memory(args.device)
    if wanted.has_adapter or not is_possible or room is None:
        return False
    if wanted.dtype is not None:
        return wanted.dtype == torch.bfloat16
    if wanted.shape is None:
        return False
    if getattr(args, "use_vllm", False) and args.vllm_mode == "colocate":
        room *= 1 - args.vllm_gpu_memory_utilization
    setup = memory.Setup("full", 0, checkpointing=True, tokens=2 * (args.max_length or 1024))
    work = memory.Work("cuda", args.world_size, True, False, 0)
    parts = memory.expected_memory(wanted.shape, setup, work, memory.rough_pass_bytes(wanted.shape, setup, work))
    return sum(parts.values()) > FLOAT32_SHARE * room
