"""Find the time that a trainer spends on the reference's scores of later steps.

A step whose scores were computed before it would look faster than it is, so that time is charged to it.
Each library does this in its own place, which is why the forward passes themselves are watched.
"""

import time
from collections import Counter
from itertools import pairwise
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.work import Race


class Moment:
    """When the device reached this point. Taking one does not wait for the device."""

    def __init__(self) -> None:
        self._time = time.perf_counter()
        self._event = torch.cuda.Event(enable_timing=True) if torch.cuda.is_available() else None
        if self._event is not None:
            self._event.record()

    def seconds_until(self, later: "Moment") -> float:
        if self._event is None:
            return later._time - self._time
        later._event.synchronize()
        return self._event.elapsed_time(later._event) / 1000


class PassesAhead:
    def __init__(self, race: Race) -> None:
        self._marks = marks_of_steps(race)
        self._passes: list[tuple[Moment, Tensor | None]] = []

    def watching(self) -> Any:
        """A context. A pass begins where it looks up its tokens."""
        look_up = nn.Embedding.forward

        def forward(embedding: nn.Embedding, tokens: Tensor) -> Tensor:
            if not torch.compiler.is_compiling():
                self._passes.append((Moment(), None if torch.is_grad_enabled() else tokens.clone()))
            return look_up(embedding, tokens)

        return mock.patch.object(nn.Embedding, "forward", forward)

    def take(self, step: int) -> Counter[int]:
        """The seconds since the last call that went to each step after `step`."""
        passes, self._passes = [*self._passes, (Moment(), None)], []
        seconds: Counter[int] = Counter()
        for (start, tokens), (end, _) in pairwise(passes):
            if tokens is None:
                continue
            text = _as_bytes(tokens.cpu())
            owners = [owner for mark, owner in self._marks.items() if mark in text]
            for owner in owners:
                if owner > step:
                    seconds[owner] += start.seconds_until(end) / len(owners)
        return seconds


def marks_of_steps(race: Race) -> dict[bytes, int]:
    """Runs of tokens that one step alone has. They stand near the end of an answer, where a tree seldom forks."""
    texts = [b"".join(map(_as_bytes, race.sequences(step))) for step in range(race.steps)]
    marks = {_as_bytes(sequence[-10:-4]): step for step in range(race.steps) for sequence in race.sequences(step)}
    return {mark: step for mark, step in marks.items() if sum(mark in text for text in texts) == 1}


def _as_bytes(tokens: Any) -> bytes:
    return np.asarray(tokens).astype(np.int32).tobytes()
