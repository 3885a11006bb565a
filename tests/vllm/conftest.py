import os

import pytest

from tests.vllm.servers import real_server, save_servable

# These tests need a Python that has vLLM, which `make test-vllm` provides.
collect_ignore_glob = [] if os.environ.get("VLLM_PYTHON") else ["test_*.py"]


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return save_servable(tmp_path_factory.mktemp("served"))


@pytest.fixture(scope="module")
def server(checkpoint):
    with real_server(checkpoint, "--dtype=float32", "--enable-lora", "--logprobs-mode=processed_logprobs") as started:
        yield started
