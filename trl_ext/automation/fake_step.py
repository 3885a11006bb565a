"""Measure a training pass's memory by running the engine on fake tensors, which have shapes and no values."""

import copy
import logging
import warnings
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from math import ceil
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import GradientCheckpointingLayer

from trl_ext.engine import Engine, Request, logprobs
from trl_ext.engine.fusions import sparing_adapter_casts
from trl_ext.engine.path import ExecutionPath
from trl_ext.engine.tiles import LogitTransform
from trl_ext.errors import import_extra, logger
from trl_ext.models import hollow, loading, trainable
from trl_ext.models.memory import LORA_RANK, Shape
from trl_ext.patching import patched
from trl_ext.sequences import TokenSequence

LAYERS = 4  # that are run. Each of the others is taken to keep as much as the largest of these.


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
        self.peak = self.live = 0

    def __torch_dispatch__(self, operator: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **kwargs or {})
        if made := _storages(result):
            for address in made.keys() - _storages((args, kwargs)).keys():  # the others are views, or changed in place
                size = made[address].nbytes()
                self.live += size
                weakref.finalize(made[address], self._free, size)
            self.peak = max(self.peak, self.live)
        return result

    def _free(self, size: int) -> None:
        self.live -= size


def _storages(values: Any) -> dict[int, Any]:
    tensors = [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor) and not leaf.is_sparse]
    return {id(storage): storage for storage in map(Tensor.untyped_storage, tensors)}


def fake_peak(shape: Shape, fake: FakePass, trust_remote_code: bool) -> int | None:
    """The most bytes that a pass holds beside weights and gradients, or `None` if the model cannot run this way."""
    torchs_log = logging.getLogger("torch._subclasses.fake_tensor")  # it prints a traceback for what is caught here
    try:
        with warnings.catch_warnings(action="ignore"), patched(torchs_log, "disabled", True):
            return _fake_peak(shape, fake, trust_remote_code)
    except Exception as error:  # a model's code may raise anything where it needs a tensor's values
        logger.debug(f"The model does not run on fake tensors: {type(error).__name__}: {error}")
        return None


def _fake_peak(shape: Shape, fake: FakePass, trust_remote_code: bool) -> int | None:
    config, dtype = copy.deepcopy(shape.config), torch.bfloat16 if fake.weights_in_half else torch.float32
    with torch.device("meta"):  # PEFT cannot move fake tensors
        loader = loading.language_model_loader(config)
        model = loader.from_config(config, dtype=dtype, trust_remote_code=trust_remote_code)
        left_out = _keep_first_layers(model)
        model = set_up(model, fake, shape.targets)
    with FakeTensorMode(allow_non_fake_inputs=True):
        hollow.replace_tensors(model, lambda tensor: torch.empty(tensor.shape, dtype=tensor.dtype))
        return peak_of_a_pass(model, fake, left_out)


def set_up(model: Any, fake: FakePass, targets: str) -> Any:
    if fake.checkpointing:
        model.activation_checkpointing_enable()
    if fake.has_adapter:
        adapter = import_extra("peft", "peft").LoraConfig(r=LORA_RANK, target_modules=targets)
        model = trainable.add_adapter(model, adapter, [])
    return model.train()


def peak_of_a_pass(model: Any, fake: FakePass, layers_left_out: int = 0) -> int | None:
    """A GPU's pass is run as a CPU's with a GPU's tiles. Its fused kernels keep less than this."""
    fusions = (sparing_adapter_casts(model),) if fake.computes_in_half else ()
    path = ExecutionPath(LogitTransform(), uses_trees=True, fusions=fusions)
    engine = Engine(model, autocast=torch.bfloat16 if fake.computes_in_half else None, path=path)
    if engine.known_obstacle() or engine.is_hybrid or engine.sparse:  # these loop over tokens, or read values
        return None
    for weight in model.parameters():
        weight.grad = torch.zeros_like(weight) if weight.requires_grad else None
    engine = engine.trying(path)  # gradients go through autograd, as under any wrapper
    memory, after_layers = PeakMemory(), []
    for layer in _layers(model):
        layer.register_forward_hook(lambda *_: after_layers.append(memory.live))
    tiles = nullcontext() if fake.device == "cpu" else patched(logprobs, "CPU_TILE", logprobs.DEVICE_TILE)
    with tiles, engine.active(), memory, engine.keeping_casts():
        loss = engine.score(_full_pack(fake), request=Request(stats=True)).logps.sum()
        for_each_layer = int(np.diff(after_layers).max(initial=0))
        loss.backward()
    return memory.peak + layers_left_out * for_each_layer


def _layers(model: Any) -> nn.ModuleList:
    lists = (module for module in model.get_decoder().modules() if isinstance(module, nn.ModuleList) and module)
    return next((layers for layers in lists if isinstance(layers[0], GradientCheckpointingLayer)), nn.ModuleList())


def _keep_first_layers(model: Any) -> int:
    """Returns how many were dropped. A layer takes a quarter of a second even on fake tensors."""
    layers = _layers(model)
    dropped = len(layers[LAYERS:])
    del layers[LAYERS:]
    return dropped


def _full_pack(fake: FakePass) -> list[TokenSequence]:
    """Pairs that share their first half, since attention copies shared keys. All tokens are scored."""
    pairs = ceil(fake.tokens / (1.5 * fake.max_length))
    half = ceil(fake.tokens / (3 * pairs))
    rows = [np.repeat([pair, side, 0], [half, half, 1]) for pair in range(pairs) for side in (0, 1)]
    return [TokenSequence.of(row, np.arange(len(row)) > 0) for row in rows]
