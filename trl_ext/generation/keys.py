"""The keys and values of rows being generated, with each prompt's held once for all its rows.

Shapes: B rows still going, P prompts, S slots (rows) a prompt, K key heads, G query heads a key head, L keys, D size.
"""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from trl_ext.engine.attention.portable import attend_block
from trl_ext.engine.attention.spans import Layer, Reach

FIRST_STEPS = 32  # there is room for these at first, and for twice as many each time it runs out
SHARED, UNUSED = -1, -2  # in place of a slot, as the owner of a key


class GroupKeys:
    """Stands in for a `TreeAttention` while decoding.

    A prompt's buffer holds its own keys, and then those of all its slots, step by step. One attention call serves all
    of a prompt's rows, so each key is read once, and a mask keeps the rows apart.

    Args:
        prefilled: For each layer, the prompts' keys and values, [P, K, longest prompt, D].
        lengths: [P], those of the prompts.
        owners: [B], each row's prompt.
        slots: [B], each row's number among its prompt's.
    """

    def __init__(self, prefilled: list[list[Tensor]], lengths: Tensor, owners: Tensor, slots: Tensor) -> None:
        self._buffers, self._lengths, self._owners, self._slots = prefilled, lengths, owners, slots
        self._width, self._start = int(slots.max()) + 1, prefilled[0][0].shape[2]
        self._steps = self._layer = 0
        self._masks: dict[tuple[Reach, torch.device], Tensor] = {}

    def advance(self) -> Tensor:
        """Make room for one more token in each row. Returns its positions, [B]."""
        self._steps, self._layer, self._masks = self._steps + 1, 0, {}
        if self._buffers[0][0].shape[2] < self._end:
            room = max(FIRST_STEPS, self._steps) * self._width
            for pair in self._buffers:
                pair[:] = [F.pad(buffer, (0, 0, 0, room)) for buffer in pair]
        return self._lengths[self._owners] + self._steps - 1

    def keep(self, rows: Tensor) -> None:
        """Go on with these rows alone. A prompt whose rows have all ended frees its buffer."""
        prompts, self._owners = self._owners[rows].unique(return_inverse=True)
        self._slots = self._slots[rows]
        if len(prompts) < len(self._lengths):
            self._lengths = self._lengths[prompts]
            for pair in self._buffers:
                pair[:] = [buffer[prompts.to(buffer.device)] for buffer in pair]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        """`query`, `key` and `value` are [1, heads, B, D]. The result is [1, B, heads, D]."""
        keys, values = self._buffers[self._layer]
        self._layer += 1
        owners, slots, end = self._owners.to(query.device), self._slots.to(query.device), self._end
        keys[owners, :, end - self._width + slots] = key[0].transpose(0, 1)
        values[owners, :, end - self._width + slots] = value[0].transpose(0, 1)
        prompts, heads, groups = len(keys), key.shape[1], query.shape[1] // key.shape[1]
        queries_PKSGD = query.new_zeros(prompts, heads, self._width, groups, query.shape[-1])
        queries_PKSGD[owners, :, slots] = query[0].transpose(0, 1).unflatten(1, (heads, groups))
        if layer.sinks is not None:
            layer = replace(layer, sinks=layer.sinks.view(heads, 1, groups).expand(-1, self._width, -1))
        mask = self._mask(layer.reach, groups, query)
        output = attend_block(queries_PKSGD.flatten(2, 3), keys[:, :, :end], values[:, :, :end], mask, layer)
        return output.unflatten(2, (self._width, groups))[owners, :, slots].flatten(1, 2)[None]

    @property
    def _end(self) -> int:
        return self._start + self._steps * self._width

    def _mask(self, reach: Reach, groups: int, like: Tensor) -> Tensor:
        """[P, 1, S * G, L], to be added."""
        if (reach, like.device) not in self._masks:
            lengths, places = self._lengths.to(like.device)[:, None], torch.arange(self._end, device=like.device)
            added = places - self._start
            holders_PL = torch.where(added >= 0, added % self._width, torch.where(places < lengths, SHARED, UNUSED))
            positions_PL = torch.where(added >= 0, lengths + added // self._width, places)
            newest = lengths + self._steps - 1
            first = newest - newest % reach.chunk if reach.chunk else newest - (reach.window or self._end) + 1
            holders = holders_PL.masked_fill(positions_PL < first, UNUSED)[:, None, None]
            slots = torch.arange(self._width, device=like.device).repeat_interleave(groups)[:, None]
            hidden = (holders != SHARED) & (holders != slots)
            self._masks[reach, like.device] = like.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
        return self._masks[reach, like.device]
