import pytest

from benchmarks.random_models import SMALL_MODELS, write
from benchmarks.random_rows import WORKLOADS


@pytest.fixture(scope="session")
def race(tmp_path_factory):
    """Four steps of eight pairs."""
    model, folder = SMALL_MODELS["dense-full"], tmp_path_factory.mktemp("random")
    write(model, folder)
    return WORKLOADS["pairs"].race(model, str(folder), is_small=True, bf16=False)
