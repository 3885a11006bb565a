"""Score token sequences with a model, as cheaply as that model allows."""

import copy
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from itertools import count
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from trl_ext.engine import layouts, limits, recompute, sharding
from trl_ext.engine.attention import tree_attention_in, without_cudnn
from trl_ext.engine.attention.spans import to_device
from trl_ext.engine.fusions import Fusion
from trl_ext.engine.head import Head, Scoring, count_chunks
from trl_ext.engine.head_hooks import Project, head_replaced, measure_transform, sparse_embedding_gradient
from trl_ext.engine.media import MediaInputs
from trl_ext.engine.packs import Plan
from trl_ext.engine.path import Path
from trl_ext.engine.planning import Planner
from trl_ext.engine.probes import plain_logps
from trl_ext.engine.request import LOGPS_ALONE, Request
from trl_ext.engine.scores import VALUES, Scores
from trl_ext.engine.self_check import choose_path
from trl_ext.engine.tiles import LogitTransform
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
        self.path = Path()
        with in_eval_mode(model):
            self.path = choose_path(self, trains, fusions)

    @property
    def uses_trees(self) -> bool:
        return self.path.uses_trees

    def runs(self, wrapped: nn.Module) -> bool:
        """Whether it was built for this, as it is now."""
        return self.wrapped is wrapped and (self.is_wrapped or not sharding.is_fully_sharded(wrapped))

    def plan(self, sequences: list[TokenSequence], groups: list[list[int]], **options: Any) -> Plan:
        """Pack `sequences`, with the options of `Planner.plan`."""
        self._check_takes(sequences)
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
        """The context for `score` and its backward pass. Outside it the model is as it was found.

        With `on_trees` false the model keeps its own attention, to be run by other code.
        """
        with ExitStack() as stack:
            stack.enter_context(without_cudnn())
            if self.uses_trees and on_trees:
                stack.enter_context(tree_attention_in(self.model))
            for fusion in self.path.fusions:
                stack.enter_context(fusion.applied())
            yield

    def keeping_casts(self) -> AbstractContextManager[Any]:
        """Cast each weight to half precision once for several packs. Weights and grad mode must stay as they are."""
        # Autocast drops its casts when its outermost context ends, even a disabled one.
        return torch.autocast(self.device.type, enabled=False) if self.autocast else nullcontext()

    def score(self, sequences: list[TokenSequence], request: Request = LOGPS_ALONE, most_scored: int = 0) -> Scores:
        """Run one pack.

        `most_scored` is the most scored tokens that any process has in this micro-step. It fixes the chunk count,
        and so of collectives, for all.
        """
        self._check_takes(sequences)
        return self._score(self.lay_out(sequences), sequences, request, most_scored)

    @torch.no_grad()
    def score_groups(self, groups: list[list[TokenSequence]], request: Request = LOGPS_ALONE) -> list[Scores]:
        """Each sequence's scores, for a model that this process holds whole. A group shares its prefixes."""
        sequences, numbers = [sequence for group in groups for sequence in group], count()
        if not sequences:
            return []
        budget = None if self.device.type == "cpu" else max(SCORING_PACK_TOKENS, *map(len, sequences))
        plan = self.plan(sequences, [[next(numbers) for _ in group] for group in groups], budget=budget)
        found: dict[int, Scores] = {}
        with self.active(), self.keeping_casts(), in_eval_mode(self.model):
            for (pack,) in plan.micro_steps:
                scores = self.score([sequences[number] for number in pack], request)
                found |= zip(pack, (Scores(it, [len(it)]) for it in scores.by_sequence(scores.table)), strict=True)
        return [found[number] for number in range(len(sequences))]

    @torch.no_grad()
    def head_inputs(self, sequences: list[TokenSequence]) -> Tensor:
        """For each scored token, what `head` needs to give the logits that predict it."""
        parts: dict[int, Tensor] = {}
        with self.active():
            for (pack,) in self.plan(sequences, [list(range(len(sequences)))], budget=sys.maxsize).micro_steps:
                some = [sequences[number] for number in pack]
                layout = self.lay_out(some)
                states = self.states_at(layout)
                parts |= zip(pack, states.split([sequence.num_scored for sequence in some]), strict=True)
        return torch.cat([parts[number] for number in range(len(sequences))])

    def states_at(self, layout: layouts.Layout) -> Tensor:
        """Run a layout, and return the head's inputs at its nodes."""
        return self.run_to_head(layout.inputs, to_device(layout.nodes, self.device))

    def run_to_head(self, inputs: dict[str, Any], nodes: Tensor) -> Tensor:
        """`states_at`, for nodes that are on the device already."""
        with head_replaced(self.model, self._head, nodes, lambda _, states: states):
            return self._forward(**inputs).logits

    @property
    def exposes_states(self) -> bool:
        """If not, the model's own logits stand in for its head's inputs."""
        return self.path.transform is not None

    @property
    def head(self) -> Head:
        return Head(self._head, self.path.transform or LogitTransform(), self.autocast)

    @property
    def _head(self) -> Any:
        return self.model.get_output_embeddings() if self.exposes_states else None

    def decodes_on_trees(self, length: int) -> bool:
        """Whether a row of this length can be computed a token at a time, from its position and the earlier keys."""
        limit = min(filter(None, (self._longest_shared_row, limits.largest_pack(self.config))), default=length)
        return self.uses_trees and length <= limit

    def casting(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, self.autocast) if self.autocast else nullcontext()

    def _check_takes(self, sequences: list[TokenSequence]) -> None:
        if self.media is None and any(sequence.media for sequence in sequences):
            raise InputError(
                f"The rows have images or clips, which a {type(self.model).__name__} cannot be given here."
            )

    def _score(
        self, layout: layouts.Layout, sequences: list[TokenSequence], request: Request, most_scored: int
    ) -> Scores:
        options = {"output_router_logits": request.router_loss} if hasattr(self.config, "output_router_logits") else {}
        with self._scoring(layout, sequences, request, most_scored) as copies, self._keeping(layout, request):
            output = self._forward(**layout.inputs, **options)
        table = output.logits.to(self.device).index_select(0, to_device(copies, self.device))
        balance = getattr(output, "aux_loss", None)
        lengths = [sequence.num_scored for sequence in sequences]
        return Scores(table, lengths, balance.to(self.device) if isinstance(balance, Tensor) else None)

    @contextmanager
    def _scoring(
        self, layout: layouts.Layout, sequences: list[TokenSequence], request: Request, most_scored: int
    ) -> Iterator[np.ndarray]:
        """While open, the model's logits are a score table. Yields the row of it for each scored token."""
        targets = np.concatenate([sequence.tokens[sequence.scored] for sequence in sequences]).astype(np.int64)
        # A token that several sequences score after the same prefix goes through the head once.
        distinct, firsts, copies = np.unique(layout.nodes << 32 | targets, return_index=True, return_inverse=True)
        teacher = None
        if request.teacher:
            states = request.teacher.engine.head_inputs(sequences)
            teacher = request.teacher.engine.head, states.index_select(0, to_device(firsts, states.device))
        # Made here, since the head cannot be told for a plain linear one once its `forward` is replaced.
        scoring = Scoring.of(self.head, teacher, request.formula(self.head.transform))
        chunks = count_chunks(max(most_scored, len(distinct)), self.config.vocab_size, self.device)

        def compute(project: Project, states: Tensor) -> Tensor:
            tokens = to_device(targets[firsts], states.device)
            table = scoring.table(project, states, tokens, chunks, self._may_add_in_place)
            if request.critic is None:
                return table
            values = request.critic(states.index_select(0, to_device(copies, states.device)), sequences)
            values = values.index_select(0, to_device(firsts, values.device))
            return torch.cat([table[:, :VALUES], values[:, None].to(table)], 1)

        # On a CPU, fresh memory for vocabulary-sized gradients is a tenth of a step.
        is_sparse = self._may_add_in_place and self.device.type == "cpu"
        with (
            head_replaced(self.model, self._head, to_device(layout.nodes[firsts], self.device), compute),
            sparse_embedding_gradient(self.model) if is_sparse else nullcontext(),
        ):
            yield copies

    def _keeping(self, layout: layouts.Layout, request: Request) -> AbstractContextManager[None]:
        if self.path.keeps_attention_weights or not (request.spare_bytes and torch.is_grad_enabled()):
            return nullcontext()
        decoder = self.model.get_decoder() if self.media else self.model
        tree = layout.inputs["tree_attention"].tree
        return recompute.keeping_what_fits(decoder, self.config, tree, request.spare_bytes, self.autocast)

    def _forward(self, **inputs: Any) -> Any:
        with self.casting():
            return self.wrapped(**inputs, use_cache=False)

    def _runs_alone(self, row: np.ndarray | TokenSequence) -> bool:
        return self._longest_shared_row is not None and len(row) > self._longest_shared_row

    def _row(self, sequence: TokenSequence) -> np.ndarray:
        """The tokens to compute: nothing needs the last scored one or what follows, unless length itself matters."""
        return sequence.tokens if self._runs_alone(sequence) else sequence.tokens[: sequence.scored_positions[-1]]

    def lay_out(self, sequences: list[TokenSequence]) -> layouts.Layout:
        if self.model.config.is_encoder_decoder:
            start_token = self.model.generation_config.decoder_start_token_id
            return layouts.as_encoder_and_decoder_rows(sequences, self.device, start_token)
        if self._runs_alone(sequences[0]):
            limits.forget_longest_row(self.model, self.device)
        rows = [self._row(sequence) for sequence in sequences]
        if self.uses_trees:
            return layouts.as_tree(rows, sequences, self.device, self.media, self.path.images_look_ahead)
        return layouts.as_padded_rows(rows, sequences, self.device, media=self.media)

    # What the self-check asks

    def trying(self, path: Path, unwrapped: bool = False) -> Self:
        """A copy that takes this path. A backward pass through an `unwrapped` one is not seen by DDP or DeepSpeed."""
        trial = copy.copy(self)
        trial.path, trial._may_add_in_place = path, False
        trial.wrapped = self.model if unwrapped else self.wrapped
        return trial

    def find_transform(self, plain: dict[str, Any]) -> LogitTransform | None:
        positions = plain.get("decoder_input_ids", plain["input_ids"]).numel()
        return measure_transform(self.model, lambda: self._forward(**plain), positions)

    def plain_outputs(self, plain: dict[str, Any], sequences: list[TokenSequence]) -> tuple[Tensor, float]:
        """What the probe should give, and the spread of such values."""
        return plain_logps(self._forward(**plain).logits, sequences)

    def probe(self, layout: layouts.Layout, sequences: list[TokenSequence]) -> Tensor:
        return self._score(layout, sequences, LOGPS_ALONE, 0).logps

    def evident_fault(self) -> str | None:
        if self.model.config.is_encoder_decoder:
            return "it is an encoder-decoder"
        if others := limits.other_layer_types(self.config):
            return f"it has {' and '.join(sorted(others))} layers"
        if not (self.model.get_decoder() if self.media else self.model).is_backend_compatible():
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
