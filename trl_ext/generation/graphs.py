"""Record a decoding step as a CUDA graph, and replay it. A step is otherwise bound by Python, not by the device."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from trl_ext.engine import kernels
from trl_ext.errors import logger

# Reads its inputs from tensors that stay in place, and has the same effect however often it is run on them.
Step = Callable[[], Tensor]

TOLERANCE = 0.05  # of the result's norm. A replay runs the same kernels, but some of them add in any order.


class StepRecorder:
    """Records one model's decoding steps. After a failure it logs a warning and stays disabled."""

    def __init__(self, model: Any, device: torch.device) -> None:
        self.device = device
        self.is_enabled = can_record(device) and all(weight.device == device for weight in model.parameters())
        self._name = type(model).__name__
        self._is_verified = False

    def record(self, step: Step, result: Tensor) -> Step | None:
        """Returns a function that replays `step`, or `None` if it cannot be recorded.

        `step` must have just run, which warms it up, and have returned `result`.
        """
        if not self.is_enabled:
            return None
        try:
            if not self._is_verified:  # a sync during capture would break it, and the device's random state too
                with forbidding_syncs():
                    step()
            replay = capture(step, self.device)
            if not self._is_verified and (replay() - result).float().norm() > TOLERANCE * result.float().norm():
                raise RuntimeError("a replay gives another result")
        except RuntimeError as error:
            self.is_enabled = False
            reason = str(error).strip().partition("\n")[0]
            logger.warning(f"{self._name} decodes without CUDA graphs, with equal results but slower: {reason}.")
            return None
        self._is_verified = True
        return replay


def can_record(device: torch.device) -> bool:
    return kernels.are_wanted(device)


@contextmanager
def forbidding_syncs() -> Iterator[None]:
    earlier = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that this mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(earlier)


def capture(step: Step, device: torch.device) -> Step:
    graph = torch.cuda.CUDAGraph()
    # Other threads, such as NCCL's watchdog, may go on calling CUDA meanwhile.
    with torch.cuda.device(device), torch.cuda.graph(graph, capture_error_mode="thread_local"):
        result = step()

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay
