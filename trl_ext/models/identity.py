"""The hashes by which a run recognises its weights. Processes and threads share the work, a tensor each."""

from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
import xxhash
from accelerate import PartialState
from accelerate.utils import gather_object
from torch import Tensor

from trl_ext.engine.sharding import reshard
from trl_ext.models import weights
from trl_ext.models.loading import has_adapter

PREFIX = "2:"  # checkpoints of format 1 hold `weights.fingerprint`, which has none
THREADS = 4


def of_base(model: Any) -> str:
    """Of all that an adapter leaves frozen. All processes call this together."""
    return _hash(model, set(weights.identifying(model)) - set(weights.trainable_names(model)))


def of_model(model: Any, base: str | None = None) -> str:
    """All processes call this together. `base` is `of_base` of a model with an adapter, if that is known."""
    if has_adapter(model):
        return _joined([base or of_base(model), _hash(model, set(weights.trainable_names(model)))])
    return _hash(model, set(weights.identifying(model)))


def of_last_trainable(model: Any) -> str:
    """Of the few trainable weights that are nearest the output, which any gradient reaches."""
    return _hash(model, set(weights.trainable_names(model)[-16:]))


def is_of_format_1(recorded: str) -> bool:
    return not recorded.startswith(PREFIX)


def _hash(model: Any, names: Collection[str]) -> str:
    """It depends on the values alone, and not on their dtype, their device or the number of processes."""
    reshard(model)
    state = PartialState()
    tensors = [tensor for name, tensor in weights.identifying(model).items() if name in names]
    own: list[tuple[int, Future[str]]] = []
    with ThreadPoolExecutor(THREADS) as pool:
        for number, tensor in enumerate(tensors):
            with weights.gathered(tensor) as whole:
                if number % state.num_processes == state.process_index:
                    own.append((number, pool.submit(_hash_of_tensor, whole)))
            if len(own) > THREADS:  # or gathered weights would pile up
                own[-THREADS - 1][1].result()
    found = gather_object([(number, future.result()) for number, future in own])
    return _joined([digest for _, digest in sorted(found)])


def _hash_of_tensor(tensor: Tensor) -> str:
    digest = xxhash.xxh3_128()
    with torch.no_grad():
        weights.add_to_hash(digest, tensor)
    return digest.hexdigest()


def _joined(digests: list[str]) -> str:
    return PREFIX + xxhash.xxh3_128_hexdigest(" ".join(digests).encode())
