"""Generate with the model that is being trained."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from trl_ext.engine import Engine, layouts
from trl_ext.engine.attention.spans import to_device
from trl_ext.engine.engine import in_eval_mode
from trl_ext.generation.drawing import Drawer, Watcher
from trl_ext.generation.interface import Completion, Generator, Prompt, Sampling
from trl_ext.generation.keys import GroupKeys
from trl_ext.media.processing import MediaProcessor
from trl_ext.models.weights import is_partitioned
from trl_ext.models.whole import whole_copy
from trl_ext.sequences import TokenSequence, batched

PREFILL_TOKENS = 8192


class LocalGenerator(Generator):
    """Prompts are computed as one tree, and a row leaves the batch when it ends.

    Args:
        args: A trainer's config, if there is one, for `max_tokens_per_pack` and to undo sharding.
        max_rows: The most completions in one batch.
    """

    def __init__(
        self,
        tokenizer: Any,
        args: Any,
        autocast: torch.dtype | None,
        max_rows: int,
        media: MediaProcessor | None = None,
    ) -> None:
        self.tokenizer, self.args, self.autocast, self.max_rows = tokenizer, args, autocast, max_rows
        self.media = media
        self._engine: Engine | None = None

    def engine_for(self, model: Any) -> Engine:
        if self._engine is None or self._engine.model is not model:
            self._engine = Engine(model, autocast=self.autocast, processor=self.media)
        return self._engine

    @contextmanager
    def serving(self, model: Any, version: int) -> Iterator[None]:
        is_copy = is_partitioned(model)  # with a whole model, processes need not keep in step
        model = whole_copy(model, self.args) if is_copy else model
        try:
            with torch.no_grad(), in_eval_mode(model), _casting_once(self.engine_for(model)):
                yield
        finally:
            self._engine = None if is_copy else self._engine

    def generate(self, prompts: list[Prompt], sampling: Sampling, watch: Watcher | None = None) -> list[Completion]:
        assert self._engine is not None
        engine, completions = self._engine, []
        sampling = replace(sampling, banned_tokens=self.media.placeholders) if self.media else sampling
        for some in batched(prompts, self.max_rows):
            drawer = Drawer(some, sampling, self.tokenizer, watch)
            if engine.decodes_on_trees(max(len(prompt.tokens) + prompt.max_new_tokens for prompt in some)):
                with engine.active():
                    _decode(engine, drawer, (self.args and self.args.max_tokens_per_pack) or PREFILL_TOKENS)
            else:
                _decode_with_transformers(engine, drawer, self.tokenizer.pad_token_id)
            completions += drawer.completions()
        return completions

    def close(self) -> None:
        self._engine = None


@contextmanager
def _casting_once(engine: Engine) -> Iterator[None]:
    """Autocast keeps only the casts of weights that need a gradient, and would cast frozen ones for every token."""
    weights = engine.model.parameters() if engine.autocast else ()
    frozen = [weight for weight in weights if weight.dtype == torch.float32 and not weight.requires_grad]
    try:
        for weight in frozen:
            weight.requires_grad_(True)
        with engine.keeping_casts():
            yield
    finally:
        for weight in frozen:
            weight.requires_grad_(False)


def _decode(engine: Engine, drawer: Drawer, budget: int) -> None:
    rows, owners, slots = _group(drawer.prompts)
    states, prefilled, shifts = _prefill(engine, rows, budget)
    lengths, shifts = np.array([len(row) - 1 for row in rows]), shifts[owners]
    keys = GroupKeys(prefilled, *(to_device(values, engine.device) for values in (lengths, owners, slots)))
    logits = engine.logits_of(states)[owners]
    while True:
        tokens, places = drawer.draw(logits)
        if not places:
            return
        if len(places) < len(tokens):
            keys.keep(to_device(np.array(places), engine.device))
            shifts = shifts[places]
        input_ids = tokens[None, places].to(engine.device)
        inputs = layouts.tree_inputs(input_ids, (keys.advance() + shifts)[None], keys)
        logits = engine.logits_of(engine.states_at(layouts.Layout(inputs, np.arange(len(places)))))


def _group(prompts: list[Prompt]) -> tuple[list[TokenSequence], np.ndarray, np.ndarray]:
    """The rows to prefill, and each prompt's row and slot. Each row has room for the most usual size of group."""
    members = defaultdict(list)
    for number, prompt in enumerate(prompts):
        members[prompt.tokens, prompt.media].append(number)
    ((width, _),) = Counter(map(len, members.values())).most_common(1)
    rows: list[TokenSequence] = []
    owners, slots = np.zeros(len(prompts), int), np.zeros(len(prompts), int)
    for (tokens, media), numbers in members.items():
        for some in batched(numbers, width):
            owners[some], slots[some] = len(rows), range(len(some))
            rows.append(TokenSequence.whole(tokens, None, media))
    return rows, owners, slots


def _prefill(engine: Engine, sequences: list[TokenSequence], budget: int) -> tuple[Tensor, list[list[Tensor]], Tensor]:
    """The head's input after each row; each layer's keys and values as [rows, heads, longest row, size]; and how far
    each row's positions have run ahead of its tokens, as they do where an image's are those of a grid."""
    rows = [sequence.tokens[:-1] for sequence in sequences]
    longest, shifts = max(map(len, rows)), torch.zeros(len(rows), dtype=torch.long, device=engine.device)
    states: dict[int, Tensor] = {}
    buffers: list[list[Tensor]] = []
    for (pack,) in engine.plan(sequences, [[number] for number in range(len(rows))], budget=budget).rounds:
        layout = layouts.as_tree(
            [rows[n] for n in pack], [sequences[n] for n in pack], engine.device, engine.may_fuse, engine.media
        )
        attention = layout.inputs["tree_attention"]
        attention.recorded = []
        ends = layout.inputs["position_ids"].flatten(0, -2)[0, layout.nodes]
        shifts[pack] = ends - to_device(attention.tree.positions[layout.nodes], engine.device)
        states |= zip(pack, engine.states_at(layout), strict=True)
        paths = to_device(np.stack([np.resize(path, longest) for path in attention.tree.paths]), engine.device)
        buffers = buffers or [
            [part.new_empty(len(rows), len(part), longest, part.shape[-1]) for part in pair]
            for pair in attention.recorded
        ]
        for pair, recorded in zip(buffers, attention.recorded, strict=True):
            for buffer, part in zip(pair, recorded, strict=True):
                buffer[pack] = part[:, paths.to(part.device)].transpose(0, 1)
    return torch.stack([states[number] for number in range(len(rows))]), buffers, shifts


def _decode_with_transformers(engine: Engine, drawer: Drawer, pad: int) -> None:
    """For models that trees do not suit. `generate` runs the model on padded rows, and is told each token."""
    model, prompts = engine.model, drawer.prompts
    longest = max(len(prompt.tokens) for prompt in prompts)
    mask = np.array([np.arange(longest) < len(prompt.tokens) for prompt in prompts])
    mask = mask if model.config.is_encoder_decoder else mask[:, ::-1].copy()
    input_ids = np.full(mask.shape, pad)
    input_ids[mask] = np.concatenate([prompt.tokens for prompt in prompts])

    def dictate(_: Tensor, logits: Tensor) -> Tensor:
        rows = drawer.going
        dictated = torch.zeros_like(logits)
        dictated[rows, drawer.draw(logits[rows].float())[0]] = 1
        return dictated

    def have_all_ended(input_ids: Tensor, _: Tensor) -> Tensor:
        return torch.full_like(input_ids[:, 0], not drawer.going, dtype=torch.bool)

    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    own = base.generation_config
    base.generation_config = GenerationConfig(decoder_start_token_id=own.decoder_start_token_id, pad_token_id=pad)
    tokens, media = to_device(input_ids, engine.device), [prompt.media for prompt in prompts]
    try:
        with engine.casting():
            base.generate(
                input_ids=tokens,
                **engine.media.for_rows(media, tokens) if engine.media and any(media) else {},
                attention_mask=to_device(mask, engine.device),
                max_new_tokens=max(prompt.max_new_tokens for prompt in prompts),
                logits_processor=LogitsProcessorList([dictate]),
                stopping_criteria=StoppingCriteriaList([have_all_ended]),
                use_cache=True,
                synced_gpus=False,
            )
    finally:
        base.generation_config = own
