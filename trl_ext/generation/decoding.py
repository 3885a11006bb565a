"""Generate on trees: compute the prompts once, and then a token for every row in each step."""

from collections import Counter, defaultdict

import numpy as np
import torch
from torch import Tensor

from trl_ext.engine import Engine, layouts
from trl_ext.engine.attention.spans import to_device
from trl_ext.generation.graphs import Step, StepRecorder
from trl_ext.generation.interface import Prompt
from trl_ext.generation.keys import GroupKeys
from trl_ext.generation.token_sampler import TokenSampler
from trl_ext.sequences import TokenSequence, batched

# Up to this many rows, a step on an accelerator takes the time of reading the weights, whatever rows have ended.
FREE_ROWS = 32


def decode(engine: Engine, recorder: StepRecorder, sampler: TokenSampler, budget: int) -> None:
    """Run until `sampler` has all its completions. Only its draw waits for the device."""
    rows, owners, slots = _group(sampler.prompts)
    states, prefilled, shifts = _prefill(engine, rows, budget)
    lengths, by_row = np.array([len(row) - 1 for row in rows]), to_device(owners, engine.device)
    batch = _Batch(engine, recorder, GroupKeys(prefilled, lengths, owners, slots, recorder.is_able), shifts[by_row])
    logits = engine.head.logits(states)
    logits = logits[by_row.to(logits.device)]
    while True:
        tokens, places = sampler.draw(logits)
        if not places:
            return
        if len(places) < len(tokens):
            tokens = tokens[to_device(np.array(places), tokens.device)]
            batch.go_on_with(places)
        logits = engine.head.logits(batch.step(tokens))


class _Batch:
    """The rows that go through the model. While steps are replayed, a row that has ended stays in it for a while."""

    _going: np.ndarray  # the places in the batch of the rows that have not ended
    _is_going: Tensor
    _replay: Step | None

    def __init__(self, engine: Engine, recorder: StepRecorder, keys: GroupKeys, shifts: Tensor) -> None:
        self.engine, self.recorder, self.keys = engine, recorder, keys
        self._reshape(shifts)

    def go_on_with(self, places: list[int]) -> None:
        """`places` count among the rows that were still going."""
        self._going = self._going[places]
        self._going_on_device = to_device(self._going, self.engine.device)
        self._is_going.zero_().index_fill_(0, self._going_on_device, 1)
        size = len(self._shifts)
        if not self.recorder.is_able or (size > FREE_ROWS and len(self._going) <= size // 2):
            self.keys.keep(self._going)
            self._reshape(self._shifts[self._going_on_device])

    def step(self, tokens: Tensor) -> Tensor:
        """The head's inputs after one more token in each row that is still going."""
        self._input_ids.index_copy_(1, self._going_on_device, tokens[None].to(self.engine.device))
        if self.keys.advance():
            self._replay = None
        if self._replay:
            states = self._replay()
        else:
            states = self._forward()
            self._replay = self.recorder.record(self._forward, states)
        return states[self._going_on_device.to(states.device)]

    def _reshape(self, shifts: Tensor) -> None:
        self._shifts, self._input_ids = shifts, torch.zeros_like(shifts)[None]
        self._going, self._is_going = np.arange(len(shifts)), torch.ones_like(shifts)
        self._going_on_device = self._nodes = torch.arange(len(shifts), device=shifts.device)
        self._replay = None

    def _forward(self) -> Tensor:
        # A row that has ended must not count on past the model's last position.
        positions = (self.keys.begin_pass().to(self._shifts.device) + self._shifts) * self._is_going
        return self.engine.run_to_head(layouts.tree_inputs(self._input_ids, positions[None], self.keys), self._nodes)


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
    for (pack,) in engine.plan(sequences, [[number] for number in range(len(rows))], budget=budget).micro_steps:
        layout = engine.lay_out([sequences[number] for number in pack])
        attention = layout.inputs["tree_attention"]
        attention.recorded = []
        numbers = to_device(np.array(pack), engine.device)
        ends = layout.inputs["position_ids"].flatten(0, -2)[0, to_device(layout.nodes, engine.device)]
        shifts[numbers] = ends - to_device(attention.tree.positions[layout.nodes], engine.device)
        states |= zip(pack, engine.states_at(layout), strict=True)
        paths = to_device(np.stack([np.resize(path, longest) for path in attention.tree.paths]), engine.device)
        buffers = buffers or [
            [part.new_empty(len(rows), len(part), longest, part.shape[-1]) for part in pair]
            for pair in attention.recorded
        ]
        for pair, recorded in zip(buffers, attention.recorded, strict=True):
            for buffer, part in zip(pair, recorded, strict=True):
                buffer[numbers.to(buffer.device)] = part[:, paths.to(part.device)].transpose(0, 1)
    return torch.stack([states[number] for number in range(len(rows))]), buffers, shifts
