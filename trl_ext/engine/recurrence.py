"""Run the convolutions and recurrent scans of hybrid models on a tree.

In transformers, such layers mix tokens through module-level functions that have one name in all models, and that get
the forward pass's keywords. They are wrapped here, so no model needs code of its own, and its kernels are still used.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from trl_ext.engine import limits
from trl_ext.engine.attention import TreeAttention
from trl_ext.engine.segments import Lookback, ScanBatches
from trl_ext.patching import patched

Function = Callable[..., Any]


@dataclass(frozen=True)
class Scan:
    """The calling convention of a scan. Its inputs for each token are [batch, tokens, ...]."""

    per_token: tuple[str, ...]
    positional: tuple[str, ...]  # the names of its first parameters
    initial_state: str
    wants_final_state: str
    zeros_keep_state: bool


DELTA_INPUTS = ("query", "key", "value", "g", "beta")
DELTA_RULE = Scan(DELTA_INPUTS, DELTA_INPUTS, "initial_state", "output_final_state", zeros_keep_state=True)
MAMBA2 = Scan(
    ("hidden_states", "dt", "B", "C", "z"),
    ("hidden_states", "dt", "A", "B", "C"),
    "initial_states",
    "return_final_states",
    zeros_keep_state=False,  # its step size has a bias
)


def _convolve(
    stock: Function, tree: TreeAttention, states: Tensor, weight: Tensor, *others: Any, **options: Any
) -> Tensor:
    """`states` is [1, channels, nodes]."""
    tree.calls += 1
    reach = (weight.shape[-1] - 1) * options.get("dilation", 1)
    lookback = tree.index(Lookback, reach, states.device)
    row = _gather(states.transpose(1, 2), lookback.sources)
    outputs = stock(row[None].transpose(1, 2), weight, *others, **options)
    return outputs.transpose(1, 2).index_select(1, lookback.places).transpose(1, 2)


def _scan(scan: Scan, stock: Function, tree: TreeAttention, *arguments: Any, **options: Any) -> Any:
    """Start each segment from its parent's final state. Autograd then adds up the children's gradients there."""
    names, is_final_wanted = scan.positional[: len(arguments)], options.get(scan.wants_final_state)
    if is_final_wanted or options.get(scan.initial_state) is not None:
        raise NotImplementedError("it passes a recurrent state from one call to the next")
    given = dict(zip(names, arguments, strict=True)) | options
    batches = tree.index(ScanBatches, scan.zeros_keep_state, arguments[0].device)
    sizes = [rows * length for rows, length in batches.shapes]
    inputs = {
        name: _gather(given[name], batches.sources).split(sizes)
        for name in scan.per_token
        if given.get(name) is not None
    }
    outputs = []
    final_states: dict[int | None, Tensor] = {}
    for number, (members, shape) in enumerate(zip(batches.members, batches.shapes, strict=True)):
        parents = [batches.segments[member].parent for member in members]
        own = given | {name: parts[number].unflatten(0, shape) for name, parts in inputs.items()}
        own[scan.initial_state] = (
            None if parents[0] is None else torch.stack([final_states[parent] for parent in parents])
        )
        own[scan.wants_final_state] = True
        output, states = stock(*[own.pop(name) for name in names], **own)
        outputs.append(output.flatten(0, 1))
        final_states |= zip(members, states.unbind(), strict=True)
    output = torch.cat(outputs).index_select(0, batches.places)[None]
    return output if scan is MAMBA2 else (output, None)


def _decline(*_: Any, **__: Any) -> None:
    """A kernel that fuses a whole layer cannot take a tree. Given `None`, the layer takes its steps one by one."""


ON_A_TREE: dict[str, Function] = {
    "causal_conv1d_fn": _convolve,
    "torch_chunk_gated_delta_rule": partial(_scan, DELTA_RULE),
    "chunk_kimi_delta_attention": partial(_scan, DELTA_RULE),
    "mamba2_chunk_scan": partial(_scan, MAMBA2),
    "mamba2_split_conv1d_scan_combined": _decline,
}


def is_hybrid(model: Any) -> bool:
    """Whether it has convolutional or recurrent layers that are built from the functions of `ON_A_TREE`."""
    return bool(mixing_functions(model))


def mixing_functions(model: Any) -> list[tuple[ModuleType, str]]:
    """The functions of `ON_A_TREE` that the model's layers call. Most models have none."""
    if limits.has_attention_alone(model.config.get_text_config(decoder=True)):  # as some sizes of a hybrid family do
        return []
    layers = model.get_decoder().modules()  # and not a critic's or an encoder's
    sources = sorted({kind.__module__ for module in layers for kind in type(module).__mro__})
    modules = [sys.modules[source] for source in sources if source in sys.modules]
    return [(module, name) for module in modules for name in ON_A_TREE if name in vars(module)]


@contextmanager
def taking_trees(functions: list[tuple[ModuleType, str]]) -> Iterator[None]:
    """Keep this open through the backward pass, where checkpointed layers rerun. Other calls are left as they are."""
    with ExitStack() as stack:
        for module, name in functions:
            stack.enter_context(patched(module, name, _wrapped(getattr(module, name), ON_A_TREE[name])))
        yield


def _wrapped(stock: Function, on_a_tree: Function) -> Function:
    @torch.compiler.disable  # a compiled layer then depends on the number of tokens alone, and not on the tree
    def call(*arguments: Any, tree_attention: TreeAttention | None = None, **options: Any) -> Any:
        if tree_attention is None:
            return stock(*arguments, **options)
        return on_a_tree(stock, tree_attention, *arguments, **options)

    return call


def _gather(values: Tensor, sources: Tensor) -> Tensor:
    """From [1, nodes, ...] to [sources, ...]. The index after the last node gives zeros."""
    by_node = values.squeeze(0)
    return torch.cat([by_node, by_node.new_zeros(1, *by_node.shape[1:])]).index_select(0, sources)
