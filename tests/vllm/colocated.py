"""Run by a Python that can import both vLLM and this package's dependencies."""

import sys
from pathlib import Path

import pytest
import torch

from tests.media.models import FAMILIES, media_rows, plain_inputs, tiny_multimodal
from tests.vllm.comparing import GREEDY, assert_follows_updates, assert_logps_agree, connect, update, with_lora
from tests.vllm.servers import SIZES, servable
from trl_ext.data import load_dataset
from trl_ext.data.encoding import Encoder, EncodingOptions
from trl_ext.data.examples import Reader
from trl_ext.data.problems import BadRows
from trl_ext.errors import InputError
from trl_ext.generation.interface import Prompt, Sampling


def check_media(name, folder):
    model, processor = tiny_multimodal(name, **SIZES)
    encoder, seen = Encoder(processor, EncodingOptions()), []
    generator = connect(
        None, folder, model, tokenizer=processor.tokenizer, media=encoder.media, vllm_max_model_length=256
    )
    for version in range(2):
        update(model, version)
        for row in media_rows(name)[:3]:
            (checked,) = Reader("prompt").read(load_dataset([row]), BadRows())
            sequence = encoder.prompt(checked.values)
            with generator.serving(model, version):
                (got,) = generator.generate([Prompt(tuple(sequence.tokens.tolist()), 0, 1, sequence.media)], GREEDY)
            best = model(**plain_inputs(processor, row)[0]).logits[0, -1].log_softmax(0).max(0)
            assert got.tokens == [best.indices.item()] and got.logps == pytest.approx([best.values.item()], abs=1e-3)
            seen.append(round(got.logps[0], 2))
    assert len(set(seen)) > 4


def main(kind, folder):
    if kind in FAMILIES:
        return check_media(kind, folder)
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
