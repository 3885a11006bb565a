"""Lets vLLM's NCCL weight transfer run on a CPU. Gloo carries its broadcasts, and CUDA's streams do nothing.

All else is vLLM's own: the routes, the meeting of the group, the packing and the loading.
"""

from unittest.mock import MagicMock

import torch
import torch.distributed as dist
from vllm.distributed.device_communicators import pynccl
from vllm.distributed.weight_transfer import base, nccl_common, nccl_engine, packed_tensor


class Communicator:
    disabled, device = False, torch.device("cpu")

    def __init__(self, group, device):
        self.group, self._gloo = group, dist.ProcessGroupGloo(group.store, group.rank, group.world_size)

    def broadcast(self, tensor, src, stream=None):
        self._gloo.broadcast(tensor, src).wait()

    def destroy(self):
        self._gloo = None


class Torch:
    accelerator = cuda = Event = MagicMock()

    def __getattr__(self, name):
        return getattr(torch, name)


class WorkerExtension:
    """Naming this makes a server's worker import the module."""


pynccl.PyNcclCommunicator = Communicator
base.torch = nccl_common.torch = nccl_engine.torch = packed_tensor.torch = Torch()
torch.Tensor.record_stream = lambda tensor, stream: None
