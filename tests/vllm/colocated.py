"""Run by a Python that can import both vLLM and this package's dependencies."""

import sys
from pathlib import Path

import pytest
import torch

from tests.vllm.comparing import GREEDY, assert_follows_updates, assert_logps_agree, connect, with_lora
from tests.vllm.servers import servable
from trl_ext.errors import InputError
from trl_ext.generation.interface import Prompt, Sampling


def main(kind, folder):
    model = with_lora(servable()) if kind == "lora" else servable()
    sampling, before = Sampling(temperature=0.6), torch.get_rng_state()
    generator = connect(None, folder, model, sampling, vllm_max_model_length=256)
    assert torch.equal(torch.get_rng_state(), before)
    assert_follows_updates(generator, model)
    generator.close()
    assert not list(Path(folder).iterdir())
    assert_logps_agree(generator, model, sampling, version=2)
    with generator.serving(model, 2), pytest.raises(InputError, match="vllm_max_model_length"):
        generator.generate([Prompt((5,) * 250, 0, 8)], GREEDY)


if __name__ == "__main__":
    main(*sys.argv[1:])
