"""Give an optimiser's bf16 weights a byte more each, so that small updates add up."""

from typing import Any

import torch
from torch import Tensor
from transformers.optimization import Adafactor

from trl_ext.engine.sharding import is_shard
from trl_ext.errors import logger
from trl_ext.step.half import rounding
from trl_ext.step.half.choice import arithmetic_for

REMAINDER = "remainder"  # in a weight's state. It is uint8, which bitsandbytes loads unchanged.
STEPS = "rounded_steps"  # in a group of weights
# These treat each weight by itself. Others keep counts or sums over all, and cannot be stepped a weight at a time.
WEIGHT_BY_WEIGHT = (torch.optim.AdamW, torch.optim.Adam, torch.optim.SGD, torch.optim.RMSprop, Adafactor)


def can_update_bf16(kind: Any) -> bool:
    """`kind` is the class of an optimiser."""
    return kind in WEIGHT_BY_WEIGHT or getattr(kind, "__module__", "").startswith("bitsandbytes.optim")


def keep_small_updates(optimizer: torch.optim.Optimizer) -> None:
    """It stays the optimiser that it was, for schedulers, callbacks and checkpoints."""
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    halves = [weight for weight in weights if weight.requires_grad and weight.dtype.itemsize < 4]
    if not halves or hasattr(optimizer, "half_updates"):
        return
    is_plain_bf16 = all(weight.dtype == torch.bfloat16 and not is_shard(weight) for weight in halves)
    if not (is_plain_bf16 and can_update_bf16(type(optimizer))):
        logger.warning(
            "Small updates will be lost. They are kept for unsharded bf16 weights, under AdamW, SGD, RMSprop, "
            "Adafactor and the optimisers of bitsandbytes. Leave out `float32_weights` to keep them here too."
        )
        return
    for weight in halves:
        weight.data = weight.data.contiguous()
    optimizer.half_updates = _HalfUpdates(optimizer)  # type: ignore[attr-defined]


class _HalfUpdates:
    """Hides the gradients of bf16 weights from the optimiser's own step, and then updates those weights."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._gradients: dict[Tensor, Tensor] = {}
        self._is_updating = False
        self._loading: dict[str, Any] = {}
        optimizer.register_step_pre_hook(self._hide_gradients)
        optimizer.register_step_post_hook(self._update)
        optimizer.register_load_state_dict_pre_hook(self._note_state)
        optimizer.register_load_state_dict_post_hook(self._restore_dtypes)

    def _hide_gradients(self, optimizer: Any, *_: Any) -> None:
        if self._is_updating:
            return
        weights = (weight for group in optimizer.param_groups for weight in group["params"])
        self._gradients = {weight: weight.grad for weight in weights if weight.grad is not None}
        for weight in self._gradients:
            if weight.dtype == torch.bfloat16:
                weight.grad = None

    @torch.no_grad()
    def _update(self, optimizer: Any, *_: Any) -> None:
        if self._is_updating:
            return
        gradients, self._gradients, self._is_updating = self._gradients, {}, True
        for weight in gradients:  # or the float32 ones would be stepped again
            weight.grad = None
        try:
            for number, group in enumerate(optimizer.param_groups):
                group[STEPS] = group.get(STEPS, 0) + 1
                update = _adamw if _is_plain_adamw(optimizer, group) else _through_float32
                for place, weight in enumerate(group["params"]):
                    if weight.dtype == torch.bfloat16 and weight in gradients:
                        key = rounding.key_from(group[STEPS], number, place)
                        update(optimizer, group, place, gradients[weight].to_dense().contiguous(), key)
        finally:
            self._is_updating = False
            for weight, gradient in gradients.items():
                weight.grad = gradient

    def _note_state(self, optimizer: Any, state: dict[str, Any]) -> None:
        self._loading = state

    def _restore_dtypes(self, optimizer: Any) -> None:
        """torch casts all that it loads to the weight's dtype, and a fused optimiser's counts to the device."""
        saved, self._loading = self._loading, {}
        for group, saved_group in zip(optimizer.param_groups, saved["param_groups"], strict=True):
            for weight, number in zip(group["params"], saved_group["params"], strict=True):
                if weight.dtype != torch.bfloat16:
                    continue
                for name, value in saved["state"].get(number, {}).items():
                    if not isinstance(value, Tensor):
                        continue
                    if name == "step":
                        optimizer.state[weight][name] = value.cpu() if _is_plain_adamw(optimizer, group) else value
                    elif name == REMAINDER or not _is_plain_adamw(optimizer, group):
                        optimizer.state[weight][name] = value.to(weight.device)


def _is_plain_adamw(optimizer: Any, group: dict[str, Any]) -> bool:
    return type(optimizer) is torch.optim.AdamW and not (group["amsgrad"] or group["maximize"] or group["capturable"])


def _take_remainder(state: dict[str, Any], weight: Tensor) -> Tensor:
    if REMAINDER not in state:
        return torch.zeros_like(weight, dtype=torch.uint8)
    return state.pop(REMAINDER).to(weight.device)


def _adamw(optimizer: Any, group: dict[str, Any], place: int, gradient: Tensor, key: int) -> None:
    """Its state has the names and the dtype that torch's own would have."""
    weight = group["params"][place]
    state = optimizer.state[weight]
    if "step" not in state:
        state.update(step=torch.tensor(0.0), exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight))
    state[REMAINDER] = _take_remainder(state, weight)
    state["step"] += 1
    count, rate, (beta1, beta2) = state["step"].item(), float(group["lr"]), map(float, group["betas"])
    step = rounding.AdamStep(
        1 - rate * group["weight_decay"],
        rate / (1 - beta1**count),
        beta1,
        beta2,
        (1 - beta2**count) ** 0.5,
        group["eps"],
    )
    moments = state["exp_avg"], state["exp_avg_sq"]
    arithmetic_for(weight.device).adamw(weight.data, state[REMAINDER], gradient, *moments, step, key)


def _through_float32(optimizer: Any, group: dict[str, Any], place: int, gradient: Tensor, key: int) -> None:
    """The optimiser steps a float32 stand-in. Changing the weight's own dtype would drop DDP's hook on it."""
    weight = group["params"][place]
    state = optimizer.state[weight]
    remainder = _take_remainder(state, weight)
    for name, value in state.items():  # as a checkpoint from before there were remainders has them
        if isinstance(value, Tensor) and value.dtype == torch.bfloat16:
            state[name] = value.float()
    stand_in = torch.nn.Parameter(rounding.widen(weight.data, remainder))
    stand_in.grad = gradient.float()
    group["params"][place], optimizer.state[stand_in] = stand_in, state
    try:
        type(optimizer).step(optimizer)
    finally:
        group["params"][place], optimizer.state[weight] = weight, optimizer.state.pop(stand_in)
    rounding.narrow(stand_in.data, weight.data, remainder, key)
    optimizer.state[weight][REMAINDER] = remainder
