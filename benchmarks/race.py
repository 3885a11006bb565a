"""Race the installed TRL on a small pretrained model and real rows. docs/performance.md gives the method."""

import sys
from pathlib import Path

import torch
import tyro
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

from benchmarks.results import Entry, Result
from benchmarks.running import run_entry
from benchmarks.tables import race_table
from benchmarks.work import Race, matmul_rate
from benchmarks.workloads import ALL_WORKLOADS, MODEL, RANDOM_MODELS, WORKLOADS

NO_CHECKPOINTING = {"activation_checkpointing": False}
NO_SHARING = {f"trl_ext.engine.{module}.shared_length": 0 for module in ("packs", "pieces", "tree")}
ALL_LOGITS = {"trl_ext.engine.engine.measure_transform": None}
NO_TRIM = {"trl_ext.engine.attention.release_freed_memory": None}
ENTRIES = {
    "TRL, defaults": Entry("trl"),
    "TRL, batch 1": Entry("trl", 1, NO_CHECKPOINTING),
    "TRL, batch 2": Entry("trl", 2, NO_CHECKPOINTING),
    "TRL, batch 1, reference ahead": Entry("trl", 1, NO_CHECKPOINTING | {"precompute_ref_log_probs": True}),
    "TRL, packing": Entry("trl", 1, NO_CHECKPOINTING | {"packing": True}),
    "trl-ext, defaults": Entry("trl_ext"),
    "trl-ext, batch 1": Entry("trl_ext", 1),
    "trl-ext, full checkpointing": Entry("trl_ext", 8, {"activation_checkpointing": True}),
    "trl-ext, no checkpointing": Entry("trl_ext", 8, NO_CHECKPOINTING),
    "trl-ext, budget 1000": Entry("trl_ext", 8, NO_CHECKPOINTING | {"max_tokens_per_pack": 1000}),
    "ablation: no sharing": Entry("trl_ext", 8, NO_CHECKPOINTING, NO_SHARING),
    "ablation: no sharing, all logits": Entry("trl_ext", 8, NO_CHECKPOINTING, NO_SHARING | ALL_LOGITS),
    "ablation: no heap trim": Entry("trl_ext", 8, {}, NO_TRIM),
}


def can_run(entry: str, race: Race) -> bool:
    """TRL's KTO refuses batch 1. TRL scores no reference ahead for images, and packs no rows without a `max_length`."""
    conditions = {
        "TRL, batch 1": race.method != "KTO",
        "TRL, batch 2": race.method == "KTO",
        "TRL, batch 1, reference ahead": race.method == "DPO" and not race.has_images,
        "TRL, packing": race.method == "SFT" and race.max_length is not None,
        "ablation: no sharing, all logits": race.method in ("DPO", "KTO", "SFT"),
    }
    return conditions.get(entry, True)


def main(
    data: Path,
    workloads: tuple[str, ...] = tuple(WORKLOADS),
    entries: tuple[str, ...] = tuple(ENTRIES),
    repeats: int = 1,
    memory_cap: float = 11.0,
) -> None:
    """Print a table for each workload.

    Args:
        data: The folder with the data files.
        workloads: Which to run.
        entries: Which to run.
        repeats: How often to go through the entries, in turn.
        memory_cap: In GB. An entry that passes it is ended.
    """
    if missing := [ALL_WORKLOADS[name].file for name in workloads if not (data / ALL_WORKLOADS[name].file).exists()]:
        sys.exit(f"{data} lacks {', '.join(missing)}. docs/performance.md says where to get them.")
    for model in {MODEL, *(ALL_WORKLOADS[name].model for name in workloads)} - RANDOM_MODELS.keys():
        snapshot_download(model, allow_patterns=["*.json", "*.safetensors", "*.txt"])
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    for name in workloads:
        race = ALL_WORKLOADS[name].race(data, tokenizer)
        rate = matmul_rate(race.bf16, 8192 if torch.cuda.is_available() else 2048)
        results: dict[str, list[Result]] = {entry: [] for entry in entries if can_run(entry, race)}
        for _ in range(repeats):
            for entry, runs in results.items():
                if not any(run.failure for run in runs):
                    result, log = run_entry(race, ENTRIES[entry], memory_cap)
                    runs.append(result)
                    print(f"{name}: {entry}: {log if result.failure else result}", file=sys.stderr)
        print(f"\n{race.method}, {name}. Matrix multiply: {rate / 1e9:.0f} GFLOP/s\n")
        rivals = [entry for entry in results if ENTRIES[entry].library == "trl"]
        print(race_table(race, results, rivals, rate), flush=True)


if __name__ == "__main__":
    tyro.cli(main)
