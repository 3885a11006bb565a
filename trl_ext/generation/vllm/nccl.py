"""Broadcast weights from the trainer's device to those of a vLLM server, through vLLM's own communicator."""

import os
import socket
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_EXCEPTION, wait
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Any
from urllib.parse import urlsplit

import torch

from trl_ext.generation.interface import GenerationError
from trl_ext.generation.vllm.client import Client, Refusal
from trl_ext.generation.vllm.options import VLLMOptions
from trl_ext.generation.waiting import in_own_thread
from trl_ext.models.weights import Weights

DEVICE_TYPES = ("cuda",)  # ROCm's too
TRANSFER = "vllm.distributed.weight_transfer"


class Unavailable(Exception):
    """NCCL cannot be used. The message gives the reason and the fix."""


class Link:
    """A process group of this process and the server's workers. After any failure it is closed for good."""

    def __init__(self, client: Client, backend: str | None, device: torch.device, port: int) -> None:
        self._client, self._device = client, device
        self._communicator: Any = None
        if device.type not in DEVICE_TYPES:
            raise Unavailable("training runs on no CUDA device.")
        if backend != "nccl":
            raise Unavailable("""the server lacks `--weight-transfer-config '{"backend": "nccl"}'`.""")
        join, self._broadcast = _transfer_functions(client)
        host, port = _rendezvous_address(client.url, port)
        size = client.call("/get_world_size")["world_size"] + 1
        group = {"master_address": host, "master_port": port, "rank_offset": 1, "world_size": size, "packed": True}
        try:
            self._communicator = self._run_with_server(
                "/init_weight_transfer_engine", {"init_info": group}, partial(join, group)
            )
        except (GenerationError, Refusal) as error:
            raise Unavailable(
                f"the server did not join this process at {host}:{port} (`VLLM_HOST_IP`, `vllm_group_port`). {error}"
            ) from None
        if self._communicator.disabled:  # it would send nothing, and report no error
            raise Unavailable("vLLM cannot load NCCL here, or `VLLM_DISABLE_PYNCCL` is set.")

    def send(self, layers: Iterable[Weights]) -> None:
        """Broadcast the layers. Each is announced only once it is ready, so a failure leaves no server waiting."""
        try:
            self._start()
            for layer in layers:
                self._send_layer({name: value.to(self._device) for name, value in layer.items()})
            self._client.call_once("/finish_weight_update", {})
        except Refusal as refusal:
            self.close()
            raise GenerationError(str(refusal)) from None
        except BaseException:
            self.close()
            raise

    @property
    def is_open(self) -> bool:
        return self._communicator is not None

    def close(self) -> None:
        if self._communicator is not None:
            communicator, self._communicator = self._communicator, None
            communicator.destroy()  # aborts a broadcast that waits for a dead server
            communicator.group.store = None  # frees the port

    def _start(self) -> None:
        try:
            self._client.call_once("/start_weight_update", {})
        except GenerationError:  # a run that crashed may have left its update open
            with suppress(GenerationError):  # vLLM objects to the missing weights, and ends the update even so
                self._client.call_once("/finish_weight_update", {})
            self._client.call_once("/start_weight_update", {})

    def _send_layer(self, layer: Weights) -> None:
        announcement = {
            "names": list(layer),
            "dtype_names": [str(value.dtype).removeprefix("torch.") for value in layer.values()],
            "shapes": [list(value.shape) for value in layer.values()],
        }
        # vLLM reads the tensors on streams of its own, and two communicators at work on one device can deadlock.
        torch.get_device_module(self._device).synchronize(self._device)
        broadcast = partial(self._broadcast, iter(layer.items()), self._communicator, 0, lambda item: item[1])
        self._run_with_server("/update_weights", {"update_info": announcement}, broadcast)

    def _run_with_server(self, route: str, body: Any, work: Callable[[], Any]) -> Any:
        """Run our side of a collective, `work`, while a POST to `route` runs the server's side.

        NCCL has no timeout, so both run in other threads and this one enforces the deadline.
        """

        def on_device() -> Any:
            with torch.accelerator.device_index(self._device.index):
                return work()

        theirs, ours = in_own_thread(partial(self._client.call_once, route, body)), in_own_thread(on_device)
        done, late = wait([theirs, ours], self._client.timeout, FIRST_EXCEPTION)
        if theirs in done:
            theirs.result()
        if ours in done and (error := ours.exception()):
            raise GenerationError(f"NCCL failed during `{route}`: {type(error).__name__}: {error}") from error
        if late:
            raise GenerationError(
                f"`{route}` did not end within {self._client.timeout:g} seconds, which `vllm_request_timeout` sets."
            )
        return ours.result()


def _transfer_functions(client: Client) -> tuple[Callable[..., Any], Callable[..., None]]:
    """vLLM's functions to join a group and to broadcast. Both sides need one release, as the packing differs."""
    theirs = client.call("/version")["version"].partition("+")[0]  # the rest names the build
    try:
        ours = import_module("vllm").__version__.partition("+")[0]
        join = import_module(f"{TRANSFER}.nccl_common").trainer_init
        broadcast = import_module(f"{TRANSFER}.packed_tensor").packed_nccl_broadcast_producer
    except (ImportError, AttributeError) as error:
        raise Unavailable(f"this side needs the server's vLLM {theirs}, and cannot import it: {error}.") from None
    if ours != theirs:
        raise Unavailable(f"the server runs vLLM {theirs}, and {ours} is installed here. Use one release for both.")
    return join, broadcast


def _rendezvous_address(url: str, port: int) -> tuple[str, int]:
    """The host and port at which the server's workers reach this process. A busy default port yields to a free one."""
    try:
        host = os.environ.get("VLLM_HOST_IP") or _local_address_toward(urlsplit(url).hostname or "")
        try:
            listener = socket.create_server((host, port))
        except OSError:
            if port != VLLMOptions.vllm_group_port:
                raise
            listener = socket.create_server((host, 0))
    except OSError as error:
        raise Unavailable(f"this process cannot listen for the server ({error}). Check `vllm_group_port`.") from None
    with listener:
        return listener.getsockname()


def _local_address_toward(host: str) -> str:
    """This machine's address on the route to `host`. vLLM's groups know only IPv4."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, 1))  # sends nothing
        return probe.getsockname()[0]
