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
    """The hash of the weights that an adapter leaves frozen. All processes call this together."""
    return _hash(model, set(weights.identifying(model)) - set(weights.trainable_names(model)))


def of_model(model: Any, base: str | None = None) -> str:
    """The hash of all weights. All processes call this together. Pass `of_base(model)` as `base` if it is known."""
    if has_adapter(model):
        return _joined([base or of_base(model), _hash(model, set(weights.trainable_names(model)))])
    return _hash(model, set(weights.identifying(model)))


def of_last_trainable(model: Any) -> str:
    """The hash of the few trainable weights nearest the output, which any gradient reaches."""
    return _hash(model, set(weights.trainable_names(model)[-16:]))


def is_of_format_1(recorded: str) -> bool:
    return not recorded.startswith(PREFIX)


def _hash(model: Any, names: Collection[str]) -> str:
    """Hash the named weights. The result does not depend on their dtype, their device or the number of processes."""
    reshard(model)
    state = PartialState()
    tensors = [tensor for name, tensor in weights.identifying(model).items() if name in names]
    futures: list[tuple[int, Future[str]]] = []
    with ThreadPoolExecutor(THREADS) as pool:
        for index, tensor in enumerate(tensors):
            with weights.gathered(tensor) as whole:
                if index % state.num_processes == state.process_index:
                    futures.append((index, pool.submit(_hash_of_tensor, whole)))
            if len(futures) > THREADS:  # or gathered weights would pile up
                futures[-THREADS - 1][1].result()
    found = gather_object([(index, future.result()) for index, future in futures])
    return _joined([digest for _, digest in sorted(found)])


def _hash_of_tensor(tensor: Tensor) -> str:
    digest = xxhash.xxh3_128()
    with torch.no_grad():
        weights.add_to_hash(digest, tensor)
    return digest.hexdigest()


def _joined(digests: list[str]) -> str:
    return PREFIX + xxhash.xxh3_128_hexdigest(" ".join(digests).encode())
