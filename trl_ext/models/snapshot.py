"""A model's weights as they once were, put back into it for a while. Each process handles only its own shards."""

import os
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import IO, Any

import torch
from accelerate import PartialState
from torch import Tensor

from trl_ext.cache import cache_folder
from trl_ext.engine.sharding import is_shard, reshard
from trl_ext.errors import InputError
from trl_ext.models import weights


@dataclass(frozen=True)
class _OnDisk:
    file: IO[bytes]
    start: int
    shape: torch.Size
    dtype: torch.dtype

    @classmethod
    def write(cls, file: IO[bytes], values: Tensor) -> "_OnDisk":
        start = file.seek(0, os.SEEK_END)
        file.write(values.flatten().view(torch.uint8).numpy().data)
        return cls(file, start, values.shape, values.dtype)

    def read(self) -> Tensor:
        values = torch.empty(self.shape, dtype=self.dtype)
        self.file.seek(self.start)
        self.file.readinto(values.flatten().view(torch.uint8).numpy().data)  # type: ignore[attr-defined]
        return values


@dataclass
class _Saved:
    """One weight: this process's shard of it, or the whole, or both where ZeRO-3 keeps a small one gathered."""

    shard: Tensor | _OnDisk | None
    whole: Tensor | _OnDisk | None


class Snapshot:
    """A copy of some of a model's tensors. All processes call each method together.

    Args:
        names: The parameters and buffers to copy.
        is_parked: Keep it off the device: in main memory, or on disk where main memory is the device.
        share: How far `blend` moves it toward the model, if it is to move.
    """

    def __init__(self, model: Any, names: list[str], is_parked: bool = False, share: float | None = None) -> None:
        self.model, self._is_parked, self._share = model, is_parked, share
        self._saved = dict.fromkeys(names, _Saved(None, None))
        for name, weight in self._current().items():
            self._saved[name] = _Saved(*map(self._stored_copy, _parts_of(weight)))

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Load the snapshot into the model. Its own weights are backed up on the device, in the gradients' room."""
        current = self._current()
        backup = {name: _Saved(*map(_empty_like, _parts_of(weight))) for name, weight in current.items()}
        _copy([pair for name, weight in current.items() for pair in _pairs(backup[name], _parts_of(weight))])
        try:
            self._put(self._saved, current)
            yield
        finally:
            self._put(backup, self._current())

    def blend(self) -> None:
        assert self._share is not None
        for name, weight in self._current().items():
            saved, (shard, whole) = self._saved[name], _parts_of(weight)
            if whole is None and saved.shard is not None:
                saved.whole = None
            if weight.requires_grad:
                for old, new in _pairs(saved, (shard, whole)):
                    old.lerp_(new.to(old), self._share)

    def read(self, names: list[str], keep: bool) -> weights.Weights:
        """The whole weights in main memory, for the process that is to `keep` them."""
        if not weights.is_partitioned(self.model):
            return {name: _tensor(self._saved[name].whole).to("cpu", copy=True) for name in names if keep}
        found = {}
        with self.applied():
            for name in names:
                values = weights.read(self.model, [name], "cpu")
                found.update(values if keep else {})
        return found

    def replace(self, values: weights.Weights) -> None:
        """Overwrite the snapshot with unsharded weights, such as `read` returns."""
        current = self._current()
        for name, whole in values.items():
            will_be_sharded = _shard_of(current[name]) is not None
            self._saved[name] = _Saved(None, whole if will_be_sharded else self._stored_copy(whole))
        if weights.is_partitioned(self.model):
            with self.applied():  # applying the snapshot cuts it down to this process's shards
                pass

    def _current(self) -> dict[str, Any]:
        reshard(self.model)
        tensors = dict(self.model.named_parameters()) | dict(self.model.named_buffers())
        return {name: tensors[name] for name in self._saved}

    def _put(self, values: dict[str, _Saved], current: dict[str, Any]) -> None:
        pairs = []
        for name, weight in current.items():
            saved, shard = values[name], _shard_of(weight)
            if _is_sharded(weight) and saved.shard is None:  # it was taken whole, or its shards are out of reach
                weights.write(self.model, {name: _tensor(saved.whole)})
                if shard is not None:
                    whole = _tensor(saved.whole) if getattr(weight, "ds_persist", False) else None
                    saved.shard, saved.whole = self._stored_copy(_shard_of(weight)), self._stored_copy(whole)
                continue
            if saved.shard is not None and shard is None:  # or the policy would silently stand in for its reference
                raise InputError(
                    "DeepSpeed has moved the model's shards to NVMe or into ZeRO++'s copies, where the reference "
                    "cannot take their place. Pass the reference as a model of its own, or train an adapter."
                )
            if hasattr(weight, "ds_id") and _is_gathered(weight) and saved.whole is None:
                weight.partition()
            parts = _parts_of(weight)
            if self._is_parked:  # one at a time, so that no second copy is held
                for source, target in _pairs(saved, parts):
                    target.copy_(_tensor(source))
                continue
            if saved.whole is not None and parts[1] is not None:  # DeepSpeed moves the model once training begins
                saved.whole = _tensor(saved.whole).to(parts[1].device)
            pairs += [(target, source) for source, target in _pairs(saved, parts)]
        _copy(pairs)

    def _stored_copy(self, values: Tensor | None) -> Tensor | _OnDisk | None:
        if values is None:
            return None
        dtype = values.dtype
        if self._share is None and dtype == torch.float32 and torch.equal(values.bfloat16().float(), values):
            dtype = torch.bfloat16  # most float32 weights were loaded from it
        elif self._share is not None and self._share < 0.5 and values.is_floating_point():
            # In half precision, so small a blend would be rounded away. Shards must keep the model's dtype, though,
            # since they are saved through the model.
            dtype = dtype if weights.is_partitioned(self.model) else torch.float32
        if self._is_parked and PartialState().device.type == "cpu" and values.numel():
            try:
                return _OnDisk.write(self._file, values.to(dtype))
            except OSError as error:
                raise OSError(
                    f"Cannot keep the reference's weights in {cache_folder('reference')}: {error}. "
                    "Set TRL_EXT_CACHE to move the cache."
                ) from error
        return values.to(dtype).to("cpu" if self._is_parked else values.device, copy=True)

    @cached_property
    def _file(self) -> IO[bytes]:
        """A temporary file without a name, so that not even a killed process leaves it behind."""
        file = tempfile.TemporaryFile(dir=cache_folder("reference"))  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file


def _is_sharded(weight: Any) -> bool:
    return hasattr(weight, "ds_id") or is_shard(weight)


def _is_gathered(weight: Any) -> bool:
    return weight.ds_status.name == "AVAILABLE"


def _shard_of(weight: Any) -> Tensor | None:
    if is_shard(weight):
        return weight.detach().to_local()
    if not hasattr(weight, "ds_id"):
        return None
    # On NVMe, or with the second copy of ZeRO++, only DeepSpeed's own gathering reaches a weight.
    is_in_reach = weight.ds_tensor.final_location != "nvme" and weight.ds_zero_param_process_group is None
    return weight.ds_tensor.detach() if is_in_reach else None


def _parts_of(weight: Any) -> tuple[Tensor | None, Tensor | None]:
    """The memory that holds a weight on this process: its shard, and the whole."""
    if not _is_sharded(weight):
        return None, weight.data
    if (shard := _shard_of(weight)) is None:
        with weights.gathered(weight) as whole:
            return None, whole.to("cpu", copy=True)
    return shard, weight.data if getattr(weight, "ds_persist", False) and _is_gathered(weight) else None


def _pairs(saved: _Saved, parts: tuple[Tensor | None, Tensor | None]) -> list[tuple[Any, Tensor]]:
    both = zip((saved.shard, saved.whole), parts, strict=True)
    return [(kept, part) for kept, part in both if kept is not None and part is not None]


def _empty_like(values: Tensor | None) -> Tensor | None:
    return None if values is None else torch.empty_like(values)


def _tensor(kept: Tensor | _OnDisk | None) -> Tensor:
    assert kept is not None
    return kept.read() if isinstance(kept, _OnDisk) else kept


def _copy(pairs: list[tuple[Tensor, Tensor]]) -> None:
    """Copy each `(target, source)` pair, in a few kernel launches for all of them."""
    by_kind = defaultdict(list)
    for target, source in pairs:
        by_kind[target.dtype, source.dtype, target.device].append((target, source))
    for alike in by_kind.values():
        torch._foreach_copy_([target for target, _ in alike], [source for _, source in alike])
