import gc
import os
import sys

import pytest
import torch

from tests.endpoint import KEY, serving
from trl_ext.errors import warn_once

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["no_proxy"] = ",".join(filter(None, ["127.0.0.1", os.environ.get("no_proxy")]))

# A GPU machine may lack these. `-m gpu` skips what needs one, where any other run fails.
EXTRAS = {
    *("anthropic", "bitsandbytes", "bm25s", "bs4", "deepspeed", "diffusers", "docx", "fastapi", "fpdf", "liger_kernel"),
    *("openai", "PIL", "playwright", "pydantic", "pypdfium2", "schemathesis", "sentence_transformers", "soundfile"),
    *("soxr", "starlette", "uvicorn", "vllm", "reasoning_gym", "websockets", "agents", "smolagents", "lm_eval"),
    *("gguf", "sentencepiece"),
}


def skip_for_a_missing_extra(report, call, node):
    error = call.excinfo.value if report.failed and call.excinfo and node.config.option.markexpr == "gpu" else None
    while error and not isinstance(error, ModuleNotFoundError):
        error = error.__cause__
    if error and error.name.partition(".")[0] in EXTRAS:
        report.outcome, report.longrepr = "skipped", (str(node.path), None, f"needs {error.name}")


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    skip_for_a_missing_extra(report, report.call, collector)
    return report


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    # Each `train()` collects garbage, and walking all that is imported would take half of the suite's time.
    gc.collect()
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    skip_for_a_missing_extra(report, call, item)
    if report.skipped and os.environ.get("CI") and not item.get_closest_marker("gpu"):
        report.outcome, report.longrepr = "failed", f"Only GPU tests may skip in CI: {report.longrepr}"
    return report


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRL_EXT_CACHE", str(tmp_path / "cache"))
    warn_once.cache_clear()


@pytest.fixture(autouse=True)
def own_path(monkeypatch):
    """Loading a function from a file adds its folder, and TRL would then take `tests/vllm` for vLLM."""
    monkeypatch.setattr(sys, "path", list(sys.path))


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


@pytest.fixture
def new_process():
    """Call it to have the runs so far count as another process's."""
    from trl_ext.runs import folder

    return folder._folders_run_in.clear
