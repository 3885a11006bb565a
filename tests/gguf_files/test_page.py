"""A GGUF export through the page. It is here because it needs llama.cpp."""

import gguf
import pytest
from playwright.sync_api import expect

from tests.gguf_files.test_real_tools import save_base
from tests.server.hub import empty_hub
from tests.server.page.browsing import (
    assert_fits_a_phone,
    chromium,
    download,
    fact,
    labelled,
    open_job,
    press,
    signed_in,
    start,
)
from tests.server.serving import TRAINING, Server

pytestmark = pytest.mark.llama_cpp


def test_a_run_becomes_a_gguf_file_and_a_modelfile(tmp_path):
    with (
        empty_hub() as hub,
        Server(tmp_path / "workspace", save_base(tmp_path / "base"), hub, has_llama_cpp=True) as server,
        chromium() as browser,
        signed_in(browser, server) as page,
    ):
        job = server.create("train", TRAINING | {"learning_rate": 0.01}, method="simpo", name="my tutor")
        open_job(page, job)
        press(page, "Export as GGUF", "link")
        labelled(page, "Quantisation").select_option("q8_0")
        survived = start(page, server)["result"]["survived"]
        expect(fact(page, "Training that survived")).to_contain_text(f"{survived:.0%}")
        file = download(page, "Download GGUF")
        assert file.suggested_filename == "my-tutor-q8_0.gguf"
        assert "Q8_0" in {tensor.tensor_type.name for tensor in gguf.GGUFReader(file.path()).tensors}
        modelfile = download(page, "Download Modelfile")
        assert modelfile.suggested_filename == "Modelfile"
        assert file.suggested_filename in modelfile.path().read_text(encoding="utf-8")
        assert_fits_a_phone(page)
