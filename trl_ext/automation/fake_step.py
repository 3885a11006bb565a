"""Measure a training pass's memory by running the engine on fake tensors, which have shapes and no values."""

import copy
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from math import ceil
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from trl_ext.engine import Engine, Request, logprobs
from trl_ext.engine.fusions import sparing_adapter_casts
from trl_ext.engine.path import ExecutionPath
from trl_ext.engine.tiles import LogitTransform
from trl_ext.errors import import_extra, logger
from trl_ext.models import hollow, loading, trainable
from trl_ext.models.memory import LORA_RANK, Shape
from trl_ext.patching import patched
from trl_ext.sequences import TokenSequence


@dataclass(frozen=True)
class FakePass:
    """All that decides how much memory a pass takes, besides the model."""

    device: str
    has_adapter: bool
    weights_in_half: bool
    computes_in_half: bool
    checkpointing: bool
    tokens: int
    max_length: int


class PeakMemory(TorchDispatchMode):
    """Counts the bytes of the tensors that are made inside, for as long as each lives."""

    def __init__(self) -> None:
        super().__init__()
        self.peak = self._live = 0

    def __torch_dispatch__(self, operator: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **kwargs or {})
        if made := _storages(result):
            for address in made.keys() - _storages((args, kwargs)).keys():  # the others are views, or changed in place
                size = made[address].nbytes()
                self._live += size
                weakref.finalize(made[address], self._free, size)
            self.peak = max(self.peak, self._live)
        return result

    def _free(self, size: int) -> None:
        self._live -= size


def _storages(values: Any) -> dict[int, Any]:
    tensors = [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor) and not leaf.is_sparse]
    return {id(storage): storage for storage in map(Tensor.untyped_storage, tensors)}


def fake_peak(shape: Shape, fake: FakePass, trust_remote_code: bool) -> int | None:
    """The most bytes that a pass holds beside weights and gradients, or `None` if the model cannot run this way."""
    with torch.device("meta"):  # PEFT cannot move fake tensors
        model = build_model(shape, fake, trust_remote_code)
    with FakeTensorMode(allow_non_fake_inputs=True):
        hollow.replace_tensors(model, lambda tensor: torch.empty(tensor.shape, dtype=tensor.dtype))
        try:
            return peak_of_a_pass(model, fake)
        except Exception as error:  # a model's code may raise anything where it needs a tensor's values
            logger.debug(f"The model does not run on fake tensors: {type(error).__name__}: {error}")
            return None


def build_model(shape: Shape, fake: FakePass, trust_remote_code: bool) -> Any:
    config, dtype = copy.deepcopy(shape.config), torch.bfloat16 if fake.weights_in_half else torch.float32
    model = loading.language_model_loader(config).from_config(config, dtype=dtype, trust_remote_code=trust_remote_code)
    if fake.checkpointing:
        model.activation_checkpointing_enable()
    if fake.has_adapter:
        adapter = import_extra("peft", "peft").LoraConfig(r=LORA_RANK, target_modules=shape.targets)
        model = trainable.add_adapter(model, adapter, [])
    return model.train()


def peak_of_a_pass(model: Any, fake: FakePass) -> int | None:
    """A GPU's pass is run as a CPU's with a GPU's tiles. Its fused kernels keep less than this."""
    fusions = (sparing_adapter_casts(model),) if fake.computes_in_half else ()
    path = ExecutionPath(LogitTransform(), uses_trees=True, fusions=fusions)
    engine = Engine(model, autocast=torch.bfloat16 if fake.computes_in_half else None, path=path)
    if engine.known_obstacle() or engine.is_hybrid or engine.sparse:  # these loop over tokens, or read values
        return None
    for weight in model.parameters():
        weight.grad = torch.zeros_like(weight) if weight.requires_grad else None
    tiles = nullcontext() if fake.device == "cpu" else patched(logprobs, "CPU_TILE", logprobs.DEVICE_TILE)
    engine = engine.trying(path)  # gradients go through autograd, as under any wrapper
    with tiles, engine.active(), PeakMemory() as memory, engine.keeping_casts():
        engine.score(_full_pack(fake), request=Request(stats=True)).logps.sum().backward()
    return memory.peak


def _full_pack(fake: FakePass) -> list[TokenSequence]:
    """Pairs that share their first half, since attention copies shared keys. All tokens are scored."""
    pairs = ceil(fake.tokens / (1.5 * fake.max_length))
    half = ceil(fake.tokens / (3 * pairs))
    rows = [np.repeat([pair, side, 0], [half, half, 1]) for pair in range(pairs) for side in (0, 1)]
    return [TokenSequence.of(row, np.arange(len(row)) > 0) for row in rows]
