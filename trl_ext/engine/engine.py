"""Score token sequences with a model, as cheaply as that model allows."""

import copy
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import count
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from trl_ext.engine import layouts, limits, recompute, recurrence, sharding
from trl_ext.engine.attention import tree_attention_in, without_cudnn
from trl_ext.engine.attention.spans import to_device
from trl_ext.engine.carry import Carry
from trl_ext.engine.fusions import Fusion, linears
from trl_ext.engine.head import Head, Scoring, count_chunks
from trl_ext.engine.head_hooks import (
    Project,
    head_in_float32,
    head_replaced,
    learns_a_prompt,
    measure_transform,
    sparse_embedding_gradient,
    without_virtual_tokens,
)
from trl_ext.engine.media import MediaInputs
from trl_ext.engine.noise import with_noise
from trl_ext.engine.passes import Plan
from trl_ext.engine.path import ExecutionPath
from trl_ext.engine.planning import Planner
from trl_ext.engine.probes import plain_logps
from trl_ext.engine.request import LOGPS_ALONE, Request
from trl_ext.engine.scores import VALUES, Scores
from trl_ext.engine.self_check import choose_path
from trl_ext.engine.sparse import SparseLayers
from trl_ext.engine.tiles import LogitTransform
from trl_ext.engine.walk import Walk
from trl_ext.errors import InputError
from trl_ext.sequences import TokenSequence

if TYPE_CHECKING:  # importing it would make the engine need xxhash
    from trl_ext.media.processing import MediaProcessor

SCORING_PACK_TOKENS = 16384  # on an accelerator, without gradients


class Engine:
    """Checks once how `model` may be run, and then plans and scores packs.

    Args:
        model: A transformers language model, or a PEFT model around one.
        wrapped: What to call, if DDP, DeepSpeed or FSDP wraps the model. All processes must then build their engine
            together, and call `score` equally often.
        autocast: The half-precision dtype to compute in, if any.
        processor: For the images and clips of sequences.
        trains: If not, the self-check spares itself a backward pass.
        fusions: To use in place of our own, if they pass the self-check.
        path: Taken with no self-check, for a model on fake tensors, whose outputs have no values to compare.
    """

    def __init__(
        self,
        model: Any,
        wrapped: nn.Module | None = None,
        autocast: torch.dtype | None = None,
        processor: "MediaProcessor | None" = None,
        *,
        trains: bool = True,
        fusions: Sequence[Fusion] = (),
        path: ExecutionPath | None = None,
    ) -> None:
        self.model = model
        self.wrapped = model if wrapped is None else wrapped
        self.autocast = autocast
        self.is_wrapped = self.wrapped is not model or sharding.is_fully_sharded(model)
        self.device = sharding.compute_device(model)
        self.config = model.config.get_text_config(decoder=True)
        self.media = MediaInputs(model, processor, self.device) if processor else None
        self._longest_shared_row = limits.longest_shared_row(self.config)
        self._may_add_in_place = not self.is_wrapped  # wrappers must see each gradient
        self._mixing_functions = recurrence.mixing_functions(model)
        self.is_hybrid = bool(self._mixing_functions)
        self.sparse = SparseLayers(model.get_decoder())
        self.float32_head = False  # set it to keep half precision out of the logits
        self.path = ExecutionPath()
        with in_eval_mode(model):
            self.path = path or choose_path(self, trains, fusions)

    @property
    def uses_trees(self) -> bool:
        return self.path.uses_trees

    @property
    def longest_in_pieces(self) -> int:
        """The longest sequence that can be computed a piece at a time."""
        return self.longest_continued if self.path.runs_in_pieces else 0

    @property
    def longest_continued(self) -> int:
        """Past this length, the model computes a token differently if it is not given the whole row."""
        bounds = (self._longest_shared_row, limits.largest_pack(self.config), self.sparse.longest_dense_row)
        return min((bound for bound in bounds if bound is not None), default=sys.maxsize)

    def runs(self, wrapped: nn.Module) -> bool:
        """Whether this engine can still run `wrapped`. It cannot once the model has been wrapped anew or sharded."""
        return self.wrapped is wrapped and (self.is_wrapped or not sharding.is_fully_sharded(wrapped))

    def plan(self, sequences: list[TokenSequence], groups: list[list[int]], **options: Any) -> Plan:
        """Pack `sequences`, with the options of `Planner.plan`."""
        self._check_media_supported(sequences)
        planner = Planner(
            self.config,
            self.device,
            self.uses_trees,
            self.model.can_generate(),
            self.media is not None,
            self._row,
            self._runs_alone,
        )
        return planner.plan(sequences, groups, **options)

    @contextmanager
    def active(self, on_trees: bool = True) -> Iterator[None]:
        """Enter this around `score` and its backward pass. On exit the model is restored.

        With `on_trees` false the model keeps its own attention, so that other code can run it.
        """
        with ExitStack() as stack:
            stack.enter_context(without_cudnn())
            if self.uses_trees and on_trees:
                stack.enter_context(tree_attention_in(self.model))
                stack.enter_context(recurrence.taking_trees(self._mixing_functions))
                stack.enter_context(self.sparse.taking_trees())
            for fusion in self.path.fusions:
                stack.enter_context(fusion.applied())
            if self.float32_head:
                stack.enter_context(head_in_float32(self.model))
            if self._adds_layers_in_place():
                stack.enter_context(linears.adding_gradients_in_place(self.model, self._head).applied())
            yield

    def _adds_layers_in_place(self) -> bool:
        """A compiled layer would have to break its graph for that."""
        is_plain_cpu = self.device.type == "cpu" and not (self.autocast or self.path.fusions)
        return is_plain_cpu and self._may_add_in_place and self.model.training

    def keeping_casts(self) -> AbstractContextManager[Any]:
        """Cast each weight to half precision once for several packs. Weights and grad mode must stay as they are."""
        # Autocast drops its casts when its outermost context ends, even a disabled one.
        return torch.autocast(self.device.type, enabled=False) if self.autocast else nullcontext()

    def score(
        self,
        sequences: list[TokenSequence],
        carry: Carry | None = None,
        request: Request = LOGPS_ALONE,
        most_scored: int = 0,
    ) -> Scores:
        """Score some sequences in one forward pass. A `Walk` gives the `carry` if they are a piece of a larger tree.

        `most_scored` is the largest number of scored tokens on any process in this micro-step. It fixes the number of
        head chunks, so that all processes run the same number of collectives.
        """
        self._check_media_supported(sequences)
        return self._score(self.lay_out(sequences, carry), sequences, request, most_scored)

    @torch.no_grad()
    def score_groups(self, groups: list[list[TokenSequence]], request: Request = LOGPS_ALONE) -> list[Scores]:
        """Score each sequence without gradients, on an unsharded model. A group's sequences share their prefixes."""
        sequences = [sequence for group in groups for sequence in group]
        if not sequences:
            return []
        budget = None if self.device.type == "cpu" else max(SCORING_PACK_TOKENS, *map(len, sequences))
        indices = count()
        numbered = [[next(indices) for _ in group] for group in groups]
        longest = min(self.longest_in_pieces, request.longest_in_pieces)
        plan = self.plan(sequences, numbered, budget=budget, longest_in_pieces=longest)
        walk, found = Walk(sequences, self.device), {}
        with self.active(), self.keeping_casts(), in_eval_mode(self.model):
            for (piece,) in plan.for_scoring():
                scores = walk.run(piece, partial(self.score, request=request))
                for index, table in zip(piece.rows, scores.by_sequence(scores.table), strict=True):
                    found[index] = Scores(table, [len(table)])
        return [found[index] for index in range(len(sequences))]

    @torch.no_grad()
    def head_inputs(self, sequences: list[TokenSequence], carry: Carry) -> Tensor:
        """The hidden state from which `head` predicts each scored token."""
        parts: dict[int, Tensor] = {}
        with self.active():
            if carry.start or carry.own is not None:
                return self.states_at(self.lay_out(sequences, carry))
            for pack in self.plan(sequences, [list(range(len(sequences)))], budget=sys.maxsize).passes:
                packed = [sequences[index] for index in pack.rows]
                layout = self.lay_out(packed)
                states = self.states_at(layout)
                parts |= zip(pack.rows, states.split([sequence.num_scored for sequence in packed]), strict=True)
        return torch.cat([parts[index] for index in range(len(sequences))])

    def states_at(self, layout: layouts.Layout) -> Tensor:
        """Run a layout, and return the head's inputs at its nodes."""
        return self.run_to_head(layout.inputs, to_device(layout.nodes, self.device))

    def run_to_head(self, inputs: dict[str, Any], nodes: Tensor) -> Tensor:
        """Run the model on `inputs`, and return the head's inputs at `nodes`, which are on the device."""
        with head_replaced(self.model, self._head, nodes, lambda _, states: states):
            return self._forward(**inputs).logits

    @property
    def exposes_states(self) -> bool:
        """Whether the head's inputs can be read. If not, the model's own logits are used in their place."""
        return self.path.transform is not None

    @property
    def head(self) -> Head:
        return Head(self._head, self.path.transform or LogitTransform(), self.autocast)

    @property
    def _head(self) -> Any:
        return self.model.get_output_embeddings() if self.exposes_states else None

    def casting(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, self.autocast) if self.autocast else nullcontext()

    def _check_media_supported(self, sequences: list[TokenSequence]) -> None:
        kinds = {attachment.item.kind for sequence in sequences for attachment in sequence.media}
        if kinds and not kinds.issubset(self.media.kinds if self.media else ()):
            raise InputError(
                f"The rows have images or clips, which a {type(self.model).__name__} cannot be given here."
            )

    def _score(
        self, layout: layouts.Layout, sequences: list[TokenSequence], request: Request, most_scored: int
    ) -> Scores:
        options = {"output_router_logits": request.router_loss} if hasattr(self.config, "output_router_logits") else {}
        with (
            self._scoring(layout, sequences, request, most_scored) as table_rows,
            self._selective_checkpointing(layout, request),
            with_noise(self.model, request.noise, layout.positions),
        ):
            output = self._forward(**layout.inputs, **options)
        table = output.logits.to(self.device).index_select(0, to_device(table_rows, self.device))
        router_loss = getattr(output, "aux_loss", None)
        lengths = [sequence.num_scored for sequence in sequences]
        return Scores(table, lengths, router_loss.to(self.device) if isinstance(router_loss, Tensor) else None)

    @contextmanager
    def _scoring(
        self, layout: layouts.Layout, sequences: list[TokenSequence], request: Request, most_scored: int
    ) -> Iterator[np.ndarray]:
        """Make the model return a score table in place of its logits. Yields each scored token's row in that table."""
        targets = np.concatenate([sequence.tokens[sequence.scored] for sequence in sequences]).astype(np.int64)
        # A token that several sequences score after the same prefix goes through the head once.
        distinct, first_indices, table_rows = np.unique(
            layout.nodes << 32 | targets, return_index=True, return_inverse=True
        )
        teacher = None
        if request.teacher:
            states = request.teacher.engine.head_inputs(sequences, replace(layout.carry, role="teacher"))
            teacher = request.teacher.engine.head, states.index_select(0, to_device(first_indices, states.device))
        # This must come before `head_replaced`, after which `Head.is_linear` is false for every head.
        scoring = Scoring.of(self.head, teacher, request.formula(self.head.transform))
        chunks = count_chunks(max(most_scored, len(distinct)), self.config.vocab_size, self.device)

        def compute(project: Project, states: Tensor) -> Tensor:
            tokens = to_device(targets[first_indices], states.device)
            table = scoring.table(project, states, tokens, chunks, self._may_add_in_place)
            if request.critic is None:
                return table
            by_token = states.index_select(0, to_device(table_rows, states.device))
            values = request.critic(by_token, sequences, replace(layout.carry, role="critic"))
            values = values.index_select(0, to_device(first_indices, values.device))
            return torch.cat([table[:, :VALUES], values[:, None].to(table)], 1)

        # On a CPU, allocating dense vocabulary-sized gradients takes a tenth of a step.
        is_sparse = self._may_add_in_place and self.device.type == "cpu"
        with (
            head_replaced(self.model, self._head, to_device(layout.nodes[first_indices], self.device), compute),
            sparse_embedding_gradient(self.model) if is_sparse else nullcontext(),
        ):
            yield table_rows

    def _selective_checkpointing(self, layout: layouts.Layout, request: Request) -> AbstractContextManager[None]:
        """Switch gradient checkpointing off in as many layers as `request.spare_bytes` has room for."""
        has_other_layers = bool(self.sparse) or (self.is_hybrid and not recompute.has_delta_rule(self.config))
        is_size_unknown = self.path.keeps_attention_weights or has_other_layers
        if is_size_unknown or not (request.spare_bytes and torch.is_grad_enabled()):
            return nullcontext()
        decoder = self.model.get_decoder() if self.media else self.model
        tree = layout.inputs["tree_attention"].tree
        return recompute.keeping_what_fits(decoder, self.config, tree, request.spare_bytes, self.autocast)

    def _forward(self, **inputs: Any) -> Any:
        with self.casting(), without_virtual_tokens(self.model, inputs):
            return self.wrapped(**inputs, use_cache=False)

    def _runs_alone(self, row: np.ndarray | TokenSequence) -> bool:
        """Whether the row is so long that it would change the rotary frequencies of others in its pack."""
        return self._longest_shared_row is not None and len(row) > self._longest_shared_row

    def _row(self, sequence: TokenSequence) -> np.ndarray:
        """The tokens to feed the model: those before the last scored one, or all if the length affects RoPE."""
        return sequence.tokens if self._runs_alone(sequence) else sequence.tokens[: sequence.scored_positions[-1]]

    def lay_out(self, sequences: list[TokenSequence], carry: Carry | None = None) -> layouts.Layout:
        if self.model.config.is_encoder_decoder:
            start_token = self.model.generation_config.decoder_start_token_id
            return layouts.as_encoder_and_decoder_rows(sequences, self.device, start_token)
        if self._runs_alone(sequences[0]):
            limits.forget_longest_row(self.model, self.device)
        rows = [self._row(sequence) for sequence in sequences]
        if self.uses_trees:
            looking_ahead = self.path.images_look_ahead, limits.looks_ahead_in_windows_alone(self.config)
            return layouts.as_tree(rows, sequences, self.device, carry or Carry(), self.media, *looking_ahead)
        return layouts.as_padded_rows(rows, sequences, self.device, media=self.media)

    # The interface of `self_check.CheckedEngine`

    def trying(self, path: ExecutionPath, unwrapped: bool = False) -> Self:
        """A copy of this engine that uses `path`. With `unwrapped`, DDP and DeepSpeed do not see its backward pass."""
        trial = copy.copy(self)
        trial.path, trial._may_add_in_place = path, False
        trial.wrapped = self.model if unwrapped else self.wrapped
        return trial

    def find_transform(self, plain: dict[str, Any]) -> LogitTransform | None:
        positions = plain.get("decoder_input_ids", plain["input_ids"]).numel()
        return measure_transform(self.model, lambda: self._forward(**plain), positions)

    def plain_outputs(self, plain: dict[str, Any], sequences: list[TokenSequence]) -> tuple[Tensor, float]:
        """The values that `probe` should return, from an ordinary forward pass, and their standard deviation."""
        return plain_logps(self._forward(**plain).logits, sequences)

    def probe(self, layout: layouts.Layout, sequences: list[TokenSequence]) -> Tensor:
        return self.checked_values(self._score(layout, sequences, LOGPS_ALONE, 0))

    def checked_values(self, scores: Scores) -> Tensor:
        return scores.logps

    def known_obstacle(self) -> str | None:
        """Why the model cannot run on trees, if that can be told without running it."""
        if self.model.config.is_encoder_decoder:
            return "it is an encoder-decoder"
        if learns_a_prompt(self.model):
            return "its adapter puts tokens before each row"
        if others := limits.other_layer_types(self.config, self.is_hybrid) - self.sparse.layer_types:
            return f"it has {' and '.join(sorted(others))} layers"
        decoder = self.model.get_decoder() if self.media else self.model
        # Few of these claim to, though their attention does.
        if not (self.is_hybrid or self.sparse or decoder.is_backend_compatible()):
            return "its layers do not go through transformers' attention interface"
        return None


@contextmanager
def in_eval_mode(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training
