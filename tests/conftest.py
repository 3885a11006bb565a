import gc
import os

import pytest
import torch

from tests.endpoint import KEY, serving
from trl_ext.errors import warn_once

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["no_proxy"] = ",".join(filter(None, ["127.0.0.1", os.environ.get("no_proxy")]))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    # Each `train()` collects garbage, and walking all that is imported would take half of the suite's time.
    gc.collect()
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and os.environ.get("CI") and not item.get_closest_marker("gpu"):
        report.outcome, report.longrepr = "failed", f"Only GPU tests may skip in CI: {report.longrepr}"
    return report


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRL_EXT_CACHE", str(tmp_path / "cache"))
    warn_once.cache_clear()


@pytest.fixture
def endpoint(monkeypatch):
    monkeypatch.setenv("SOME_KEY", KEY)
    with serving() as server:
        yield server


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny model."""
    from tests.training import save_tiny  # the engine's tests run with torch and transformers alone

    return save_tiny(tmp_path_factory.mktemp("models") / "tiny")
