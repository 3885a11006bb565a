"""Score token sequences with a model, as cheaply as that model allows."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from trl_ext.engine import layouts, limits
from trl_ext.engine.attention import tree_attention_in
from trl_ext.engine.attention.spans import to_device
from trl_ext.engine.head import measure_transform, scoring_head
from trl_ext.engine.packs import Packer, Plan
from trl_ext.engine.scores import Scores
from trl_ext.engine.self_check import disagreement, first_root_poisoned, probe_sequences
from trl_ext.errors import logger
from trl_ext.sequences import TokenSequence

# On a CPU, larger packs fall out of the cache and smaller ones repeat the work that is done per weight.
CPU_PACK_TOKENS = 1024


class Engine:
    """Checks once how `model` may be run, and then plans and scores packs.

    Args:
        model: A transformers language model, or a PEFT model around one.
        wrapped: What to call, if DDP, DeepSpeed or FSDP wraps the model. All processes must then build their engine
            together, and call `score` equally often.
        autocast: The half-precision dtype to compute in, if any.
    """

    def __init__(self, model: Any, wrapped: nn.Module | None = None, autocast: torch.dtype | None = None) -> None:
        self.model = model
        self.wrapped = model if wrapped is None else wrapped
        self.autocast = autocast
        self.device: torch.device = model.device
        self.config = model.config.get_text_config(decoder=True)
        self._longest_shared_row = limits.longest_shared_row(self.config)
        self.uses_trees = False
        self.may_fuse = self.device.type == "cuda"
        with torch.no_grad(), in_eval_mode(model):
            fault = self._self_check()
        if fault:
            logger.warning(f"{type(model).__name__} runs on padded rows, with equal results but slower: {fault}.")

    def plan(
        self,
        sequences: list[TokenSequence],
        groups: list[list[int]],
        *,
        min_packs: int = 1,
        budget: int | None = None,
        processes: int = 1,
    ) -> Plan:
        """Pack `sequences`. Each of `groups` lists some that should stay together."""
        largest = limits.largest_pack(self.config) if self.uses_trees else None
        packer = Packer([self._row(sequence) for sequence in sequences], not self.uses_trees, self._runs_alone)
        return packer.plan(
            groups,
            min_packs=min_packs,
            target=CPU_PACK_TOKENS if self.device.type == "cpu" and budget is None else None,
            budget=min(filter(None, (budget, largest)), default=None),
            processes=processes,
        )

    def active(self) -> AbstractContextManager[None]:
        """The context for `score` and its backward pass. Outside it the model is as it was found."""
        return tree_attention_in(self.model) if self.uses_trees else nullcontext()

    def keeping_casts(self) -> AbstractContextManager[Any]:
        """Cast each weight to half precision once for several packs. Weights and grad mode must stay as they are."""
        # Autocast drops its casts when its outermost context ends, even a disabled one.
        return torch.autocast(self.device.type, enabled=False) if self.autocast else nullcontext()

    def score(
        self, sequences: list[TokenSequence], *, stats: bool = False, router_loss: bool = False, most_scored: int = 0
    ) -> Scores:
        """Run one pack. `most_scored` is the most scored tokens that any process has in this round."""
        return self._score(self._lay_out(sequences), sequences, stats, router_loss, most_scored)

    def _score(
        self, layout: layouts.Layout, sequences: list[TokenSequence], stats: bool, router_loss: bool, most_scored: int
    ) -> Scores:
        targets = np.concatenate([sequence.tokens[sequence.scored] for sequence in sequences]).astype(np.int64)
        # A token that several sequences score after the same prefix goes through the head once.
        distinct, copies = np.unique(layout.nodes << 32 | targets, return_inverse=True)
        nodes, targets_once = to_device(distinct >> 32, self.device), to_device(distinct & 0xFFFFFFFF, self.device)
        options = {"output_router_logits": router_loss} if hasattr(self.config, "output_router_logits") else {}
        most_scored = max(most_scored, len(distinct))
        # On a CPU, fresh memory for vocabulary-sized gradients is a tenth of a step. Wrappers must see each gradient.
        in_place = self.device.type == "cpu" and self.wrapped is self.model
        with scoring_head(
            self.model, self._transform, nodes, targets_once, stats=stats, most_scored=most_scored, in_place=in_place
        ):
            output = self._forward(**layout.inputs, **options)
        table = output.logits.to(self.device).index_select(0, to_device(copies, self.device))
        balance = getattr(output, "aux_loss", None)
        lengths = [sequence.num_scored for sequence in sequences]
        return Scores(table, lengths, balance.to(self.device) if isinstance(balance, torch.Tensor) else None)

    def _forward(self, **inputs: Any) -> Any:
        with torch.autocast(self.device.type, self.autocast) if self.autocast else nullcontext():
            return self.wrapped(**inputs, use_cache=False)

    def _runs_alone(self, row: np.ndarray | TokenSequence) -> bool:
        return self._longest_shared_row is not None and len(row) > self._longest_shared_row

    def _row(self, sequence: TokenSequence) -> np.ndarray:
        """The tokens to compute: nothing needs the last scored one or what follows, unless length itself matters."""
        return sequence.tokens if self._runs_alone(sequence) else sequence.tokens[: sequence.scored_positions[-1]]

    def _lay_out(self, sequences: list[TokenSequence]) -> layouts.Layout:
        if self.model.config.is_encoder_decoder:
            start_token = self.model.generation_config.decoder_start_token_id
            return layouts.as_encoder_and_decoder_rows(sequences, self.device, start_token)
        if self._runs_alone(sequences[0]):
            limits.forget_longest_row(self.model, self.device)
        rows = [self._row(sequence) for sequence in sequences]
        if self.uses_trees:
            return layouts.as_tree(rows, sequences, self.device, self.may_fuse)
        return layouts.as_padded_rows(rows, sequences, self.device)

    def _self_check(self) -> str | None:
        """Choose the fastest path that agrees with the plain model. Returns why trees cannot be used, if so."""
        sequences = probe_sequences(self.config.vocab_size)
        plain = self._lay_out(sequences).inputs
        positions = plain.get("decoder_input_ids", plain["input_ids"]).numel()
        self._transform = measure_transform(self.model, lambda: self._forward(**plain), positions)
        if self.model.config.is_encoder_decoder:
            return "it is an encoder-decoder"
        if others := limits.other_layer_types(self.config):
            return f"it has {' and '.join(sorted(others))} layers"
        if not self.model.is_backend_compatible():
            return "its layers do not go through transformers' attention interface"
        logits = self._forward(**plain).logits
        self.uses_trees = True
        fault = self._tree_fault(sequences, logits)
        if fault and self.may_fuse:
            self.may_fuse, fused_fault = False, fault
            if not (fault := self._tree_fault(sequences, logits)):
                logger.warning(f"Using portable attention, since with the fused kernel {fused_fault}.")
        self.uses_trees = not fault
        return fault

    def _tree_fault(self, sequences: list[TokenSequence], logits: torch.Tensor) -> str | None:
        layout = self._lay_out(sequences)
        try:
            with self.active():
                logps = self._score(layout, sequences, False, False, 0).logps
                calls = layout.inputs["tree_attention"].calls
                with first_root_poisoned(self.model, layout) as healthy:
                    poisoned = self._score(layout, sequences, False, False, 0).logps
        except Exception as error:  # whatever a model's code makes of a tree, padded rows remain
            fault: str | None = f"a tree fails in it ({type(error).__name__}: {error})"
        else:
            in_half = self.autocast is not None or any(p.dtype.itemsize < 4 for p in self.model.parameters())
            fault = disagreement(logps, logits, sequences, in_half)
            if calls < self.config.num_hidden_layers or poisoned[healthy].isnan().any():
                fault = "it mixes tokens by other means than attention"
        if self.wrapped is not self.model and dist.is_initialized():
            faults: list[str | None] = [None] * dist.get_world_size()
            dist.all_gather_object(faults, fault)
            return next(filter(None, faults), None)
        return fault


@contextmanager
def in_eval_mode(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training
