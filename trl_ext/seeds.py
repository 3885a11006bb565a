"""Derive seeds, and keep or seed the global random number generators."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def seed_from(*keys: int) -> int:
    """A seed below 2**63 that depends on all the keys and on their order."""
    return int(np.random.SeedSequence([key % 2**64 for key in keys]).generate_state(1, np.uint64)[0] >> 1)


class RandomState:
    """A snapshot of the global generators of Python, NumPy and torch, and of `device` if that is an accelerator."""

    def __init__(self, device: torch.device | None = None) -> None:
        self._python = random.getstate()
        self._numpy = np.random.get_state()
        self._torch = torch.get_rng_state()
        self._accelerators = {}
        if device is not None and device.type != "cpu":
            self._accelerators[device] = torch.get_device_module(device).get_rng_state(device)

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        torch.set_rng_state(self._torch)
        for device, state in self._accelerators.items():
            torch.get_device_module(device).set_rng_state(state, device)


@contextmanager
def random_state_kept(device: torch.device | None = None) -> Iterator[None]:
    """Undo whatever the block draws from the global generators, and any seeding of them."""
    state = RandomState(device)
    try:
        yield
    finally:
        state.restore()


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the CPU's global generators for a block, so that a user's function draws the same after a restart."""
    with random_state_kept():
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)
        yield
