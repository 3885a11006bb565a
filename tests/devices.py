"""Run the CUDA path on a GPU where there is one, and else in Triton's interpreter. Count what it costs."""

from collections import Counter
from importlib import import_module

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from trl_ext.engine import kernels

KERNEL_MODULES = dict.fromkeys(("decode", "gate", "head", "norm", "rotary"), "trl_ext.engine.kernels")
KERNEL_MODULES["fused"] = "trl_ext.step.half"
INTERPRETER = [] if torch.cuda.is_available() else [pytest.param("cpu", marks=pytest.mark.jobs)]
DEVICES = [pytest.param("cuda", marks=pytest.mark.gpu), *INTERPRETER]


@pytest.fixture
def fused(monkeypatch):
    """Use the Triton kernels on any device."""
    monkeypatch.setattr(kernels, "run_on", lambda device: True)


@pytest.fixture(params=DEVICES)
def device(request, fused):
    return torch.device(request.param)


@pytest.fixture
def fresh_trials():
    """For a test that breaks a kernel. What the trials find is otherwise kept for the whole process."""
    kernels.passes.cache_clear()
    yield
    kernels.passes.cache_clear()


def on_launch(monkeypatch, replacement):
    for name, package in KERNEL_MODULES.items():
        monkeypatch.setattr(import_module(f"{package}.{name}"), "launch", replacement)


def count_kernels(monkeypatch):
    """Launches by module, such as `norm`, from now on."""
    from trl_ext.engine.kernels.launch import launch

    counts = Counter()

    def counted(kernel, *arguments, **options):
        counts[kernel.fn.__module__.rpartition(".")[2]] += 1
        launch(kernel, *arguments, **options)

    on_launch(monkeypatch, counted)
    return counts


class Traffic(TorchDispatchMode):
    """Launches, and the bytes that they read and write if each touches its tensors once. Triton kernels do not run."""

    FREE = ("empty", "detach", "_unsafe_view", "lift_fresh", "prim.")
    GATHERS = ("index.Tensor", "index_select", "embedding.default", "gather")

    def __init__(self, monkeypatch):
        super().__init__()
        self.launches = self.bytes = self.product_bytes = 0
        on_launch(monkeypatch, lambda kernel, grid, *arguments, **_: self._count(arguments))

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result, name = function(*arguments, **options or {}), str(function)
        if function.is_view or any(word in name for word in self.FREE):
            return result
        before = self.bytes
        self._count([result, result] if any(word in name for word in self.GATHERS) else [arguments, result])
        if "mm" in name:
            self.product_bytes += self.bytes - before
        return result

    def _count(self, values):
        self.launches += 1
        tensors = {id(value): value for value in tree_leaves(values) if isinstance(value, torch.Tensor)}
        self.bytes += sum(tensor.nbytes for tensor in tensors.values())
