import pytest

from tests.vllm.servers import NCCL, PYTHON, real_server, save_servable

FLAGS = ("--dtype=float32", "--enable-lora", "--logprobs-mode=processed_logprobs")


def pytest_runtest_setup(item):
    if not PYTHON:  # in CI, a skip is a failure
        pytest.skip("needs vLLM, or `VLLM_PYTHON` set to a Python that has it; `make test-vllm` provides one")


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return save_servable(tmp_path_factory.mktemp("served"))


@pytest.fixture(scope="session")
def server(checkpoint):
    extension = "--worker-extension-cls=tests.vllm.without_cuda.WorkerExtension"
    with real_server(checkpoint, *FLAGS, NCCL, extension) as started:
        yield started
