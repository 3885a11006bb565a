"""Run by two processes: weights that ZeRO-3 or FSDP has split reach vLLM whole."""

import sys
from itertools import product

import pytest
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM

from tests.vllm.comparing import GREEDY, PROMPTS, connect, plain_greedy, update, with_lora
from tests.vllm.linked import fails_after_a_layer, forbid_folders
from trl_ext.generation.interface import GenerationError
from trl_ext.generation.vllm import export
from trl_ext.runtime import Runtime


def check(model, is_fsdp, url, folder):
    import deepspeed

    for parameter in model.parameters():
        dist.broadcast(parameter.data, 0)
    update(model, 1)
    prompt = PROMPTS[dist.get_rank()]
    want = plain_greedy(model, prompt)
    if is_fsdp:
        fully_shard(model)
        assert all(isinstance(parameter, DTensor) for parameter in model.parameters())
    else:
        deepspeed.zero.Init(module=model, config_dict_or_path={"train_micro_batch_size_per_gpu": 1}, dtype=model.dtype)
        assert not any(parameter.numel() for parameter in model.parameters())
    generator = connect(url, folder, model, runtime=Runtime(model.device, rank=dist.get_rank(), world_size=2))
    with pytest.MonkeyPatch.context() as patch:
        if dist.get_rank() == 0:  # while the other goes on to gather the next layer
            patch.setattr(export.BaseWeights, "__iter__", fails_after_a_layer)
        with pytest.raises(GenerationError, match="MemoryError"), generator.serving(model, 0):
            pass
    with generator.serving(model, 0):
        assert generator.generate([prompt], GREEDY)[0].tokens == want
    dist.barrier()
    generator.close()


def main(kind, checkpoint, folder, url=None):
    """With a server, `kind` is the weights' route. Without one it is the sharding, as a process has one engine."""
    import deepspeed

    deepspeed.init_distributed("gloo")
    if kind == "nccl":
        forbid_folders()
    for has_adapter, is_fsdp in product((False, True), repeat=2) if url else [(False, kind == "fsdp")]:
        model = AutoModelForCausalLM.from_pretrained(checkpoint)
        check(with_lora(model) if has_adapter else model, is_fsdp, url, folder)
    print("passed")


if __name__ == "__main__":
    main(*sys.argv[1:])
