"""Attention over a tree, registered with transformers so that no model needs code of its own."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, GradientCheckpointingLayer

from trl_ext.engine.attention.portable import attend_block
from trl_ext.engine.attention.routes import PORTABLE, Route, fused_route
from trl_ext.engine.attention.spans import Layer, Reach, Spans, to_device
from trl_ext.engine.carry import Carry
from trl_ext.engine.heap import release_freed_memory
from trl_ext.engine.precision import compute_dtype
from trl_ext.engine.tree import Tree

NAME = "trl_ext_tree"

Index = TypeVar("Index")


class TreeAttention:
    """One pack's tree. It reaches the layers as a forward keyword, which survives gradient checkpointing."""

    def __init__(
        self, tree: Tree, carry: Carry, bidirectional: np.ndarray | None = None, in_windows_alone: bool = False
    ) -> None:
        """`bidirectional` marks the nodes that see later ones, in all layers or in those with a window alone."""
        self.tree, self.carry = tree, carry
        self._in_windows_alone = in_windows_alone
        self.bidirectional = bidirectional if bidirectional is not None and bidirectional.any() else None
        self._bidirectional_spans = partial(Spans, bidirectional=self.bidirectional)
        self.may_fuse = self.bidirectional is None
        self.calls = 0
        self.was_eager = False
        self._indices: dict[tuple[Any, ...], Any] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        """`query`, `key` and `value` are [1, heads, nodes, size]. The result is [1, nodes, heads, size]."""
        self.calls += 1
        if query.device.type == "cpu":  # this is called once per layer, also when checkpointing recomputes one
            release_freed_memory()
        # The backward pass of `squeeze` is a view, where that of an index would fill and copy a whole tensor.
        query, key, value = (states.squeeze(0).transpose(0, 1) for states in (query, key, value))
        fused = fused_route(query, key, value, layer) if self.may_fuse else None
        route = fused or PORTABLE
        self.was_eager |= route is PORTABLE and layer.needs_eager
        place, own = self.carry.place("keys"), (key, value)
        if self.carry.before:
            key, value = (torch.cat(parts) for parts in zip(*self.carry.read(place), own, strict=True))
        output = route.attend(query, key, value, self._index(route, layer.reach, query.device), layer)
        if self.exits:
            nodes = self.index(_nodes_of_rows, self.exits, query.device)
            output = self.carry.leave(place, output, *(states.index_select(0, nodes) for states in own))
        return output[None]

    @property
    def exits(self) -> range:
        """The rows whose keys and last states are kept."""
        return range(len(self.tree.paths))[self.carry.exits]

    def index(self, build: Callable[[Tree, Any, torch.device], Index], setting: Any, device: torch.device) -> Index:
        """What `build` makes of the tree, which all layers with the same setting share."""
        if (build, setting, device) not in self._indices:
            self._indices[build, setting, device] = build(self.tree, setting, device)
        return self._indices[build, setting, device]

    def _index(self, route: Route, reach: Reach, device: torch.device) -> Any:
        is_causal = self.bidirectional is None or (self._in_windows_alone and not reach.window)
        if is_causal:
            return self.index(route.index, reach, device)
        return self.index(self._bidirectional_spans, reach, device)


def _nodes_of_rows(tree: Tree, rows: range, device: torch.device) -> Tensor:
    """One row after the other, without the kept prefix."""
    return to_device(np.concatenate([tree.paths[row][tree.kept :] for row in rows]), device)


@torch.compiler.disable  # a compiled layer then depends on the number of tokens alone, and not on the tree
def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    *,
    tree_attention: TreeAttention | None = None,
    scaling: float | None = None,
    dropout: float = 0.0,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    indices: Tensor | None = None,
    position_ids: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    if unknown := [name for name, other in others.items() if isinstance(other, Tensor)]:
        raise NotImplementedError(f"its attention takes `{unknown[0]}`")
    query, key, value = (states.to(compute_dtype(query)) for states in (query, key, value))
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    if tree_attention is None and isinstance(attention_mask, Tensor):  # a layer that is run on whole rows
        layer = Layer(Reach(), scale, dropout, softcap, s_aux)
        return attend_block(query, key, value, attention_mask, layer).transpose(1, 2), None
    if tree_attention is None:
        raise NotImplementedError("it does not pass its keywords on to its attention")
    if not isinstance(attention_mask, Reach):
        raise NotImplementedError("it builds its own attention mask")
    chosen = indices[0] if indices is not None and indices.numel() else None
    return tree_attention.attend(query, key, value, Layer(attention_mask, scale, dropout, softcap, s_aux, chosen)), None


def _describe_mask(config: Any, local_size: int | None = None, **_: Any) -> Reach:
    """Replaces transformers' dense mask with a `Reach`, from which each layer learns its window or chunk size."""
    if local_size is not None and local_size == getattr(config, "attention_chunk_size", None):
        return Reach(chunk=local_size)
    return Reach(window=local_size)


AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, _describe_mask)


@contextmanager
def tree_attention_in(model: Any) -> Iterator[None]:
    """Switch the model to tree attention. Keep this open through the backward pass, where checkpointed layers rerun."""
    config = model.config
    sub_configs = {name: getattr(config, name) for name in config.sub_configs if getattr(config, name, None)}
    # transformers has a public setter and no public getter. The key "" stands for the top-level config.
    earlier = {name: sub_config._attn_implementation for name, sub_config in sub_configs.items()}
    earlier[""] = config._attn_implementation
    text = [name for name, sub_config in sub_configs.items() if sub_config is config.get_text_config(decoder=True)]
    model.set_attn_implementation(dict.fromkeys(["", *text], NAME) if text else NAME)  # media encoders keep theirs
    try:
        with _numbering_layers(model):
            yield
    finally:
        model.set_attn_implementation(earlier)


@contextmanager
def _numbering_layers(model: nn.Module) -> Iterator[None]:
    """Hand each layer a `Carry` of its own, in the passes that carry anything."""

    def begin(number: int, layer: nn.Module, arguments: Any, options: dict[str, Any]) -> Any:
        tree = options.get("tree_attention")
        if not isinstance(tree, TreeAttention) or not (tree.carry.before or tree.exits):
            return None
        own = copy(tree)
        own.carry = replace(tree.carry, layer=number)
        return arguments, options | {"tree_attention": own}

    def end(layer: nn.Module, arguments: Any, options: dict[str, Any], output: Any) -> None:
        if isinstance(tree := options.get("tree_attention"), TreeAttention):
            tree.carry.end_layer()

    layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    with ExitStack() as stack:
        for number, layer in enumerate(layers):
            stack.enter_context(layer.register_forward_pre_hook(partial(begin, number), with_kwargs=True))
            stack.enter_context(layer.register_forward_hook(end, with_kwargs=True))
        yield


@contextmanager
def without_cudnn() -> Iterator[None]:
    """On recent cards SDPA prefers cuDNN, which spends tens of milliseconds planning each shape that it meets."""
    earlier = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(earlier)
