"""What a CPU cannot do: sleep, reload experts, and NCCL itself. These need vLLM's CUDA build."""

import pytest
import torch

from tests.vllm.servers import NCCL, real_server, run_beside_vllm

pytestmark = [pytest.mark.gpu, pytest.mark.vllm]


@pytest.mark.parametrize("kind", ["full", "lora", "untied lora", "experts"])
def test_a_colocated_engine_follows_the_weights_across_sleeps(kind, tmp_path):
    run_beside_vllm("colocated", kind, tmp_path / "run", gpus="0")


def test_weights_reach_a_server_over_nccl(checkpoint, tmp_path):
    if torch.cuda.device_count() < 2:
        pytest.skip("NCCL needs a device for each side")
    with real_server(checkpoint, "--dtype=float32", "--enable-lora", NCCL, gpus="1") as server:
        run_beside_vllm("linked", server.url, tmp_path, gpus="0")
