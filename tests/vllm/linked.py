"""Run beside vLLM: weights reach a server through its weight-transfer routes, and no folder."""

import socket
import sys
from pathlib import Path

import pytest
import torch

from tests.distributed.launching import free_port
from tests.vllm.comparing import assert_follows_updates, connect, with_lora
from tests.vllm.servers import servable
from trl_ext.generation.interface import GenerationError
from trl_ext.generation.vllm import export, nccl
from trl_ext.generation.vllm.client import Client


def forbid_folders():
    """Without a GPU, it also lets gloo stand in for NCCL."""
    export.save_base = None
    if not torch.cuda.is_available():
        import tests.vllm.without_cuda  # noqa: F401

        nccl.DEVICE_TYPES = ("cpu",)


def fails_after_a_layer(base, layers=export.BaseWeights.__iter__):
    yield next(layers(base))
    raise MemoryError


def main(url, folder):
    forbid_folders()
    device, port = "cuda" if torch.cuda.is_available() else "cpu", free_port()
    model = servable().to(device)
    generator = connect(url, folder, model, vllm_group_port=port)
    assert_follows_updates(generator, model)
    assert not list(Path(folder).glob("**/*.*"))
    with pytest.raises(OSError, match="in use"):
        socket.create_server(("127.0.0.1", port))
    generator.close()
    socket.create_server(("127.0.0.1", port)).close()

    with pytest.MonkeyPatch.context() as patch:  # which leaves an update open on the server
        patch.setattr(export.BaseWeights, "__iter__", fails_after_a_layer)
        with pytest.raises(GenerationError, match="MemoryError"), generator.serving(model, 0):
            pass
    assert_follows_updates(generator, model)

    adapted = with_lora(servable()).to(device)
    other = connect(url, folder, adapted)
    assert_follows_updates(other, adapted)
    other.close()
    assert_follows_updates(generator, model)  # though the server has been in another group since
    generator.close()
    assert not [card for card in Client(url, 60, 0).call("/v1/models")["data"] if card.get("parent")]


if __name__ == "__main__":
    main(*sys.argv[1:])
