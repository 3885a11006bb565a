"""Attention for one new token in each row, with a prompt's keys read once for all its rows.

The keys are split over programs, so that one prompt fills the device. Their number is read from a tensor, so the
launch is the same at every step. `generation/keys.py` describes their layout.

Shapes: B rows, P prompts, S slots a prompt, K key heads, L keys, D size.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from trl_ext.engine.attention.spans import Layer
from trl_ext.engine.kernels.launch import launch, tanh

PROGRAMS_WANTED = 512  # a few for each multiprocessor of a large card
MAX_SPLITS = 32
MIN_KEYS_PER_SPLIT = 128
LOWEST = tl.constexpr(-1e30)  # stands in for minus infinity, whose differences would be NaN


def attend(
    query: Tensor,
    keys_PKLD: Tensor,
    values_PKLD: Tensor,
    rows_PS: Tensor,
    lengths: Tensor,
    step: Tensor,
    start: int,
    layer: Layer,
) -> Tensor:
    """`query` and the result are [B, heads, D].

    Args:
        rows_PS: The row in each slot, or -1.
        lengths: [P], those of the prompts.
        step: How many tokens each row has added, with the new one.
        start: Where the added keys begin.
    """
    query = query.contiguous()
    (count, heads, size), value_size = query.shape, values_PKLD.shape[-1]
    (prompts, key_heads, capacity), slots = keys_PKLD.shape[:3], rows_PS.shape[1]
    sizes = {
        "VALUE_SIZE": value_size,
        "BLOCK_VALUE": max(16, triton.next_power_of_2(value_size)),
    }
    is_wide = max(size, value_size) * query.element_size() > 256  # such blocks must be smaller to fit shared memory
    queries = slots * heads // key_heads
    block_queries = min(32 if is_wide else 64, max(16, triton.next_power_of_2(queries)))
    grid = prompts * key_heads, triton.cdiv(queries, block_queries)
    splits = max(1, min(MAX_SPLITS, PROGRAMS_WANTED // (grid[0] * grid[1]), capacity // MIN_KEYS_PER_SPLIT))
    parts = query.new_empty(count, heads, splits, value_size, dtype=torch.float32)
    log_masses = query.new_empty(count, heads, splits, dtype=torch.float32)
    launch(
        _attend_to_a_split,
        (*grid, splits),
        *(query, keys_PKLD, values_PKLD, rows_PS, lengths, step, parts, log_masses),
        *(start, capacity, slots, layer.scale),
        KEY_HEADS=key_heads,
        GROUP=heads // key_heads,
        SIZE=size,
        WINDOW=layer.reach.window,
        CHUNK=layer.reach.chunk,
        SOFTCAP=layer.softcap or None,
        BLOCK_SIZE=max(16, triton.next_power_of_2(size)),
        BLOCK_QUERIES=block_queries,
        BLOCK_KEYS=32 if is_wide else 64,
        num_stages=2,
        **sizes,
    )
    result = query.new_empty(count, heads, value_size)
    tensors = parts, log_masses, layer.sinks, result
    launch(_join_splits, (count * heads,), *tensors, splits, HEADS=heads, BLOCK_SPLITS=MAX_SPLITS, **sizes)
    return result


@triton.jit(do_not_specialize=["start", "capacity", "slots"])
def _attend_to_a_split(
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    rows: tl.tensor,
    lengths: tl.tensor,
    step: tl.tensor,
    parts: tl.tensor,
    log_masses: tl.tensor,
    start: tl.tensor,
    capacity: tl.tensor,
    slots: tl.tensor,
    scale: tl.tensor,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    CHUNK: tl.constexpr,
    SOFTCAP: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_VALUE: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    buffer, split, splits = tl.program_id(0), tl.program_id(2), tl.num_programs(2)
    prompt, key_head = buffer // KEY_HEADS, buffer % KEY_HEADS
    members = tl.program_id(1) * BLOCK_QUERIES + tl.arange(0, BLOCK_QUERIES)
    slot = members // GROUP
    row = tl.load(rows + prompt * slots + slot, slot < slots, -1)
    head = (row * KEY_HEADS + key_head) * GROUP + members % GROUP  # counted through all rows
    columns, value_columns = tl.arange(0, BLOCK_SIZE)[None, :], tl.arange(0, BLOCK_VALUE)[None, :]
    q = tl.load(query + head[:, None] * SIZE + columns, (row[:, None] >= 0) & (columns < SIZE), 0.0)

    length, steps = tl.load(lengths + prompt).to(tl.int32), tl.load(step).to(tl.int32)
    newest, earliest = length + steps - 1, 0
    if WINDOW is not None:
        earliest = newest - WINDOW + 1
    if CHUNK is not None:
        earliest = newest - newest % CHUNK
    end = start + steps * slots
    share = tl.cdiv(tl.cdiv(end, splits), BLOCK_KEYS) * BLOCK_KEYS
    peak, mass = tl.full((BLOCK_QUERIES,), LOWEST, tl.float32), tl.zeros((BLOCK_QUERIES,), tl.float32)
    total = tl.zeros((BLOCK_QUERIES, BLOCK_VALUE), tl.float32)
    for first in range(split * share, tl.minimum(end, (split + 1) * share), BLOCK_KEYS):
        places = first + tl.arange(0, BLOCK_KEYS)
        is_prompt, added = places < start, tl.maximum(places - start, 0)
        positions = tl.where(is_prompt, places, length + added // slots)
        is_read = tl.where(is_prompt, places < length, places < end) & (positions >= earliest)
        offsets = (buffer.to(tl.int64) * capacity + places)[:, None]
        k = tl.load(keys + offsets * SIZE + columns, is_read[:, None] & (columns < SIZE), 0.0)
        v = tl.load(values + offsets * VALUE_SIZE + value_columns, is_read[:, None] & (value_columns < VALUE_SIZE), 0.0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        if SOFTCAP is not None:
            scores = tanh(scores / SOFTCAP) * SOFTCAP
        is_visible = is_read[None, :] & (is_prompt[None, :] | ((added % slots)[None, :] == slot[:, None]))
        new_peak = tl.maximum(peak, tl.max(tl.where(is_visible, scores, LOWEST), 1))
        factor, weights = tl.exp(peak - new_peak), tl.exp(tl.where(is_visible, scores - new_peak[:, None], LOWEST))
        total = total * factor[:, None] + tl.dot(weights.to(v.dtype), v, input_precision="ieee")
        peak, mass = new_peak, mass * factor + tl.sum(weights, 1)

    mass = tl.maximum(mass, 1.0, tl.PropagateNan.ALL)  # it is under 1 only if a row sees no key in this split
    target = head * splits + split
    tl.store(log_masses + target, peak + tl.log(mass), row >= 0)
    is_stored = (row[:, None] >= 0) & (value_columns < VALUE_SIZE)
    tl.store(parts + target[:, None] * VALUE_SIZE + value_columns, total / mass[:, None], is_stored)


@triton.jit(do_not_specialize=["splits"])
def _join_splits(
    parts: tl.tensor,
    log_masses: tl.tensor,
    sinks: tl.tensor,
    result: tl.tensor,
    splits: tl.tensor,
    HEADS: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    BLOCK_VALUE: tl.constexpr,
) -> None:
    head = tl.program_id(0).to(tl.int64)
    split, columns = tl.arange(0, BLOCK_SPLITS), tl.arange(0, BLOCK_VALUE)
    logs = tl.load(log_masses + head * splits + split, split < splits, LOWEST)
    is_part = (split[:, None] < splits) & (columns[None, :] < VALUE_SIZE)
    outputs = tl.load(parts + (head * splits + split[:, None]) * VALUE_SIZE + columns[None, :], is_part, 0.0)
    peak = tl.max(logs, 0)
    weights = tl.exp(logs - peak)
    mass = tl.sum(weights, 0)
    if sinks is not None:
        mass += tl.exp(tl.load(sinks + head % HEADS).to(tl.float32) - peak)
    tl.store(result + head * VALUE_SIZE + columns, tl.sum(outputs * weights[:, None], 0) / mass, columns < VALUE_SIZE)
