"""What each of two processes loads, holds and recomputes. Run by `test_memory.py`, which judges what it writes."""

import copy
import json
import os
import sys
from pathlib import Path
from unittest.mock import patch

import torch
from peft import LoraConfig

from tests.distributed.worker import BACKENDS, allow_fsdp_on_a_cpu
from tests.text import make_rows
from tests.training import StopAt, build, logged
from trl_ext.engine import recompute
from trl_ext.models import weights
from trl_ext.step import reference_scores
from trl_ext.step.batch import Step
from trl_ext.trainers import backends

LEARN = {"optim": "adamw_torch", "learning_rate": 0.01, "max_steps": 4, "bf16": True}
HALF = {
    "adapter": lambda: {"peft_config": LoraConfig(r=4)},
    "full": dict,
    # Each of the 40 pairs is a pack, which is enough for the sum of gradients to be rounded at random.
    "bf16_weights": lambda: {
        "model_init_kwargs": {"dtype": "bfloat16"},
        "float32_weights": False,
        "rows": make_rows("chat_pair", 40),
        "per_device_train_batch_size": 1,
        "gradient_accumulation_steps": 20,
    },
}


def make(method, folder, **options):
    options = {"model": model, "per_device_train_batch_size": 4} | options | copy.deepcopy(BACKENDS[backend])
    if "deepspeed" in options:
        options["deepspeed"]["bf16"] = {"enabled": "auto"}
    return build(method, folder, **options)


def recomputed(folder):
    """The first process has room for both layers, and the second for one."""
    trainer, passes = make("SFT", folder, max_steps=1, bf16=True), []
    trainer.steps.make_step = lambda examples, _: passes.clear() or Step(examples)  # to leave the self-check out
    for layer in trainer.model.model.layers:
        layer.input_layernorm.register_forward_hook(lambda *_: passes.append(torch.is_grad_enabled()))
    with (
        patch.object(backends, "spare_bytes", lambda *_: 1500 if rank else 2**30),
        patch.object(recompute, "bytes_per_layer", lambda *_: 1000),
    ):
        trainer.train()
    return sum(passes) - 2


def read_weights(folder):
    """For each model that is sharded from the first process, whether this one had read its weights."""
    found, shard = [], backends.shard_from_first

    def noting(loaded, *arguments):
        found.append(any(bool(weight.any()) for weight in loaded.parameters()))
        shard(loaded, *arguments)

    with patch.object(backends, "shard_from_first", noting):
        make("KD", folder, teacher_model_name_or_path=model)
        make("DPO", folder, ref_model=model)
    return found


def in_half(case, folder):
    with patch.multiple(reference_scores, FIRST_WINDOW_SECONDS=-1, WINDOW_SECONDS=-1):
        make("DPO", folder / "broken", callbacks=[StopAt(2)], **LEARN | HALF[case]()).train()
        (unbroken := make("DPO", folder / "unbroken", **LEARN | HALF[case]())).train()
        hashes = [weights.fingerprint(unbroken.model)]
        (resumed := make("DPO", folder / "broken", **LEARN | HALF[case]())).train(True)
    return {"losses": logged(unbroken, "loss"), "hashes": [*hashes, weights.fingerprint(resumed.model)]}


if __name__ == "__main__":
    backend, model, output, rank = sys.argv[1], sys.argv[2], Path(sys.argv[3]), int(os.environ["RANK"])
    if backend == "fsdp2" and not torch.cuda.is_available():
        allow_fsdp_on_a_cpu()
    cases = HALF if backend == "ddp" else ("adapter", "full")
    facts = {
        "half": {case: in_half(case, output / case) for case in cases},
        "recomputed": recomputed(output / "recomputed"),
        "read": read_weights(output / "read") if backend == "fsdp2" else None,
    }
    (output / f"{rank}.json").write_text(json.dumps(facts), encoding="utf-8")
    torch.distributed.barrier()  # as `trainer.end` does: a process that exits ahead of the other can abort
    torch.distributed.destroy_process_group()
