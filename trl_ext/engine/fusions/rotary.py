"""Recognise a model's `apply_rotary_pos_emb` by what it computes. Models differ in which columns they pair."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from trl_ext.engine import kernels
from trl_ext.engine.precision import compute_dtype

NAME = "apply_rotary_pos_emb"
TRIAL_TOKENS = 3


def patches(model: nn.Module) -> list[tuple[Any, str, Any]]:
    sources = {sys.modules.get(type(module).__module__) for module in model.modules()}
    functions = {source: vars(source)[NAME] for source in sources if source and NAME in vars(source)}
    return [(source, NAME, _FusedRotary(_unpatched(function))) for source, function in functions.items()]


@dataclass(frozen=True)
class _Call:
    """What decides the result of a call, apart from the tensors' values."""

    count: int  # the tensors to rotate: 2 for queries and keys, or 1
    size: int
    angles: int
    heads_dim: int | None  # the `unsqueeze_dim` that was passed


@dataclass(frozen=True)
class _FusedRotary:
    original: Callable[..., Any]

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        call = _describe(arguments, options)
        half = call and _measure(self.original, call)
        if not (call and half):
            return self.original(*arguments, **options)
        *parts, cos, sin = arguments
        by_token = [part.transpose(1, 2) if call.heads_dim != 2 else part for part in parts]
        if not all(_passes(part, cos, half) for part in by_token):
            return self.original(*arguments, **options)
        from trl_ext.engine.kernels.rotary import rotate

        rotated = [rotate(part, cos, sin, half, compute_dtype(part)) for part in by_token]
        results = tuple(part.transpose(1, 2) if call.heads_dim != 2 else part for part in rotated)
        return results if len(results) > 1 else results[0]


def _unpatched(function: Callable[..., Any]) -> Callable[..., Any]:
    """The original function. All models of a family share it, so another engine may have patched it already."""
    return function.original if isinstance(function, _FusedRotary) else function


def _describe(arguments: tuple[Any, ...], options: dict[str, Any]) -> _Call | None:
    if torch.compiler.is_compiling() or options.keys() - {"unsqueeze_dim"}:
        return None
    if [getattr(argument, "ndim", None) for argument in arguments] not in ([4, 3, 3], [4, 4, 3, 3]):
        return None
    *parts, cos, sin = arguments
    if cos.requires_grad or sin.requires_grad or parts[0].shape[-1] != parts[-1].shape[-1]:
        return None
    call = _Call(len(parts), parts[0].shape[-1], cos.shape[-1], options.get("unsqueeze_dim"))
    return call if kernels.run_on(cos.device) and cos.numel() else None


@cache
def _measure(function: Callable[..., Any], call: _Call) -> int | None:
    """Find the `half` with which `_plain` equals this function. Both are bilinear, so one random input is enough."""
    shapes = [(2, TRIAL_TOKENS, 4, call.size)] * call.count + [(2, TRIAL_TOKENS, call.angles)] * 2
    *parts, cos, sin = kernels.noise(torch.device("cpu"), torch.float32, *shapes)
    options = {} if call.heads_dim is None else {"unsqueeze_dim": call.heads_dim}
    dim = 2 if call.heads_dim == 2 else 1
    try:
        results = function(*(part.transpose(dim, 2) for part in parts), cos, sin, **options)
        got = torch.stack(results if call.count > 1 else [results]).transpose(dim + 1, 3)
    except (RuntimeError, TypeError, ValueError):  # the function expects other shapes, or cannot run on a CPU
        return None
    for half in (call.angles // 2, call.angles):
        if call.angles in (half, 2 * half) and 2 * half <= call.size:
            wanted = torch.stack([_plain(part, cos, sin, half) for part in parts])
            if got.shape == wanted.shape and torch.allclose(got, wanted, atol=1e-5):
                return half
    return None


def _plain(states_BTHD: Tensor, cos_BTR: Tensor, sin_BTR: Tensor, half: int) -> Tensor:
    first, second, rest = states_BTHD.float().tensor_split([half, 2 * half], -1)
    cos, sin = cos_BTR[:, :, None].float(), sin_BTR[:, :, None].float()
    rotated_first = first * cos[..., :half] - second * sin[..., :half]
    rotated_second = second * cos[..., -half:] + first * sin[..., -half:]
    return torch.cat([rotated_first, rotated_second, rest], -1)


def _passes(states_BTHD: Tensor, cos: Tensor, half: int) -> bool:
    settings = states_BTHD.dtype, cos.dtype, tuple(states_BTHD.shape[2:]), cos.shape[-1], half
    return kernels.passes("rotary embedding", _trial, cos.device, compute_dtype(states_BTHD), *settings)


def _trial(
    device: torch.device,
    dtype: torch.dtype,
    input_dtype: torch.dtype,
    angle_dtype: torch.dtype,
    heads_and_size: tuple[int, int],
    angles: int,
    half: int,
) -> tuple[list[Tensor], list[Tensor]]:
    from trl_ext.engine.kernels.rotary import rotate

    shapes = [(1, TRIAL_TOKENS, *heads_and_size)] + [(1, TRIAL_TOKENS, angles)] * 2
    states, cos, sin = kernels.noise(device, angle_dtype, *shapes)
    inputs, given = [states.to(input_dtype)], {"cos_BTR": cos, "sin_BTR": sin, "half": half}
    return (
        kernels.with_gradients(partial(rotate, **given, dtype=dtype), inputs),  # type: ignore[arg-type]
        kernels.with_gradients(partial(_plain, **given), inputs),  # type: ignore[arg-type]
    )
