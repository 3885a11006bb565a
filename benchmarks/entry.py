"""One entry of the race, in a process of its own so that its peak memory is its own."""

import json
import math
import sys
import tempfile
import time
from dataclasses import dataclass, field
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.workloads import BF16, MAX_LENGTH, MODEL, STEPS, WORKLOADS


@dataclass(frozen=True)
class Entry:
    library: str
    batch_size: int = 8
    options: dict[str, Any] = field(default_factory=dict)
    patches: dict[str, Any] = field(default_factory=dict)  # parts of the engine to switch off
    methods: tuple[str, ...] = ("DPO", "KTO", "Reward", "SFT")


NO_CHECKPOINTING = {"activation_checkpointing": False}
NO_SHARING = {"trl_ext.engine.packs.shared_length": lambda *_: 0, "trl_ext.engine.tree.shared_length": lambda *_: 0}
ALL_LOGITS = {"trl_ext.engine.engine.measure_transform": lambda *_: None}
ENTRIES = {
    "TRL, defaults": Entry("trl"),
    "TRL, batch 1": Entry("trl", 1, NO_CHECKPOINTING, methods=("DPO", "Reward", "SFT")),
    "TRL, batch 2": Entry("trl", 2, NO_CHECKPOINTING, methods=("KTO",)),  # its KTO refuses batch 1
    "TRL, batch 1, reference ahead": Entry(
        "trl", 1, NO_CHECKPOINTING | {"precompute_ref_log_probs": True}, methods=("DPO",)
    ),
    "TRL, packing": Entry("trl", 1, NO_CHECKPOINTING | {"packing": True}, methods=("SFT",)),
    "trl-ext, defaults": Entry("trl_ext"),
    "trl-ext, no checkpointing": Entry("trl_ext", 8, NO_CHECKPOINTING),
    "ablation: no sharing": Entry("trl_ext", 8, NO_CHECKPOINTING, NO_SHARING),
    "ablation: no sharing, all logits": Entry(
        "trl_ext", 8, NO_CHECKPOINTING, NO_SHARING | ALL_LOGITS, ("DPO", "KTO", "SFT")
    ),
}


def run(workload_name: str, entry_name: str, rows: list[dict[str, Any]], output_dir: str) -> dict[str, float]:
    import torch
    from datasets import Dataset

    workload, entry = WORKLOADS[workload_name], ENTRIES[entry_name]
    library = import_module(entry.library)
    trainer_class, config_class = (getattr(library, workload.method + kind) for kind in ("Trainer", "Config"))
    if find_spec("deepspeed"):
        import_module("deepspeed")  # Accelerate would, inside either constructor, though neither uses it
    for target, stand_in in entry.patches.items():
        mock.patch(target, stand_in).start()
    config = config_class(
        output_dir,
        bf16=BF16,
        use_cpu=not torch.cuda.is_available(),
        max_length=MAX_LENGTH,
        num_train_epochs=1,
        per_device_train_batch_size=entry.batch_size,
        gradient_accumulation_steps=workload.rows_per_step // entry.batch_size,
        save_strategy="no",
        **entry.options,
    )
    dataset = Dataset.from_list(rows)
    start = time.perf_counter()
    trainer = trainer_class(MODEL, args=config, train_dataset=dataset)
    if entry.options.get("packing"):  # a batch now counts blocks, so the same rows need fewer for the same steps
        trainer.args.gradient_accumulation_steps = math.ceil(len(trainer.train_dataset) / STEPS)
    output = trainer.train()
    seconds = time.perf_counter() - start
    assert output.global_step == STEPS
    return {"seconds": seconds, "loss": output.training_loss, "cuda_bytes": torch.cuda.max_memory_allocated()}


if __name__ == "__main__":
    workload_name, entry_name, rows_file, result_file = sys.argv[1:]
    with tempfile.TemporaryDirectory() as folder:
        result = run(workload_name, entry_name, json.loads(Path(rows_file).read_bytes()), folder)
    Path(result_file).write_text(json.dumps(result), encoding="utf-8")
