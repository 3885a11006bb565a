"""Run by two processes: weights that ZeRO-3 or FSDP has split reach the server whole."""

import sys
from itertools import product
from pathlib import Path

import pytest
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM

from tests.vllm.comparing import GREEDY, PROMPTS, connect, plain_greedy, update, with_lora
from trl_ext.generation.interface import GenerationError


def main(url, checkpoint, folder):
    import deepspeed

    deepspeed.init_distributed("gloo")
    place = {"process_index": dist.get_rank(), "world_size": 2}
    for prepare, is_fsdp in product((lambda model: model, with_lora), (True, False)):
        model = prepare(AutoModelForCausalLM.from_pretrained(checkpoint))
        for parameter in model.parameters():
            dist.broadcast(parameter.data, 0)
        update(model, 1)
        prompt = PROMPTS[dist.get_rank()]
        want = plain_greedy(model, prompt)
        if is_fsdp:
            fully_shard(model)
            assert all(isinstance(parameter, DTensor) for parameter in model.parameters())
        else:
            config = {"train_micro_batch_size_per_gpu": 1}
            deepspeed.zero.Init(module=model, config_dict_or_path=config, dtype=model.dtype)
            assert not any(parameter.numel() for parameter in model.parameters())
        generator = connect(url, folder, model, **place)
        with generator.serving(model, 0):
            assert generator.generate([prompt], GREEDY)[0].tokens == want

    unwritable = connect(url, folder, model, vllm_weights_dir=str(Path(checkpoint) / "config.json"), **place)
    with pytest.raises(GenerationError, match="NotADirectoryError"), unwritable.serving(model, 0):
        pass
    print("passed")


if __name__ == "__main__":
    main(*sys.argv[1:])
