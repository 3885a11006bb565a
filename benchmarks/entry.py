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

from transformers import AutoProcessor, TrainerCallback

from benchmarks.workloads import ALL_WORKLOADS, GROUP, MAX_LENGTH, MODEL, NEW_TOKENS, Workload


@dataclass(frozen=True)
class Entry:
    library: str
    batch_size: int = 8
    options: dict[str, Any] = field(default_factory=dict)
    patches: dict[str, Any] = field(default_factory=dict)  # parts of the engine to switch off
    methods: tuple[str, ...] = ("DPO", "KTO", "Reward", "SFT", "GRPO")

    def can_run(self, workload: Workload) -> bool:
        """TRL scores no reference ahead for images, and packs no rows without a `max_length`."""
        refused = {"precompute_ref_log_probs": workload.model != MODEL, "packing": workload.length is not None}
        return workload.method in self.methods and not any(map(refused.get, self.options))


NO_CHECKPOINTING = {"activation_checkpointing": False}
NO_SHARING = {"trl_ext.engine.packs.shared_length": lambda *_: 0, "trl_ext.engine.tree.shared_length": lambda *_: 0}
ALL_LOGITS = {"trl_ext.engine.engine.measure_transform": lambda *_: None}
ENTRIES = {
    "TRL, defaults": Entry("trl"),
    "TRL, batch 1": Entry("trl", 1, NO_CHECKPOINTING, methods=("DPO", "Reward", "SFT", "GRPO")),
    "TRL, batch 2": Entry("trl", 2, NO_CHECKPOINTING, methods=("KTO",)),  # its KTO refuses batch 1
    "TRL, batch 1, reference ahead": Entry(
        "trl", 1, NO_CHECKPOINTING | {"precompute_ref_log_probs": True}, methods=("DPO",)
    ),
    "TRL, packing": Entry("trl", 1, NO_CHECKPOINTING | {"packing": True}, methods=("SFT",)),
    "trl-ext, defaults": Entry("trl_ext"),
    "trl-ext, full checkpointing": Entry("trl_ext", 8, {"activation_checkpointing": True}),
    "trl-ext, no checkpointing": Entry("trl_ext", 8, NO_CHECKPOINTING),
    "ablation: no sharing": Entry("trl_ext", 8, NO_CHECKPOINTING, NO_SHARING),
    "ablation: no sharing, all logits": Entry(
        "trl_ext", 8, NO_CHECKPOINTING, NO_SHARING | ALL_LOGITS, ("DPO", "KTO", "SFT")
    ),
}


class Phases(TrainerCallback):
    """A reward that varies. In either library it is called as generation ends, which parts a step in two."""

    def __init__(self) -> None:
        self.totals = {"generation": 0.0, "update": 0.0, "tokens": 0}

    def digits(self, completions: list[Any], completion_ids: list[list[int]], **_: Any) -> list[float]:
        self._end_phase("generation")
        self.totals["tokens"] += sum(map(len, completion_ids))
        texts = [completion[0]["content"] for completion in completions]
        return [(1 + sum(map(str.isdigit, text))) / (1 + len(text)) for text in texts]

    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        self._since = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._end_phase("update")

    def _end_phase(self, name: str) -> None:
        now = time.perf_counter()
        self.totals[name] += now - self._since
        self._since = now


def run(workload_name: str, entry_name: str, rows: list[dict[str, Any]], output_dir: str) -> dict[str, float]:
    import torch
    from datasets import Dataset, Image, List

    workload, entry = ALL_WORKLOADS[workload_name], ENTRIES[entry_name]
    library = import_module(entry.library)
    trainer_class, config_class = (getattr(library, workload.method + kind) for kind in ("Trainer", "Config"))
    if find_spec("deepspeed"):
        import_module("deepspeed")  # Accelerate would, inside either constructor, though neither uses it
    for target, stand_in in entry.patches.items():
        mock.patch(target, stand_in).start()
    is_online, phases = workload.method == "GRPO", Phases()
    lengths = (
        {"max_completion_length": NEW_TOKENS, "num_generations": GROUP}
        if is_online
        else {"max_length": None if workload.length else MAX_LENGTH}
    )
    others: dict[str, Any] = {"reward_funcs": phases.digits, "callbacks": [phases]} if is_online else {}
    config = config_class(
        output_dir,
        bf16=workload.bf16,
        use_cpu=not torch.cuda.is_available(),
        num_train_epochs=1,
        per_device_train_batch_size=entry.batch_size if is_online else min(entry.batch_size, workload.rows_per_step),
        gradient_accumulation_steps=max(1, workload.rows_per_step * (GROUP if is_online else 1) // entry.batch_size),
        save_strategy="no",
        **lengths | entry.options,
    )
    adapter = import_module("peft").LoraConfig(r=16, target_modules="all-linear") if workload.lora else None
    dataset = Dataset.from_list(rows)
    if "images" in dataset.column_names:  # as one tile each, since TRL's 34 to a pair would not fit in memory
        dataset = dataset.cast_column("images", List(Image()))
        others["processing_class"] = AutoProcessor.from_pretrained(workload.model, do_image_splitting=False)
    start = time.perf_counter()
    trainer = trainer_class(workload.model, args=config, train_dataset=dataset, peft_config=adapter, **others)
    if entry.options.get("packing"):  # a batch now counts blocks, so the same rows need fewer for the same steps
        trainer.args.gradient_accumulation_steps = math.ceil(len(trainer.train_dataset) / workload.steps)
    output = trainer.train()
    seconds = time.perf_counter() - start
    assert output.global_step == workload.steps
    result = {"seconds": seconds, "loss": output.training_loss, "cuda_bytes": torch.cuda.max_memory_allocated()}
    return result | (phases.totals if is_online else {})


if __name__ == "__main__":
    workload_name, entry_name, rows_file, result_file = sys.argv[1:]
    with tempfile.TemporaryDirectory() as folder:
        result = run(workload_name, entry_name, json.loads(Path(rows_file).read_bytes()), folder)
    Path(result_file).write_text(json.dumps(result), encoding="utf-8")
