"""Race the installed TRL through both libraries' public trainers. docs/performance.md gives the method."""

import json
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

import torch
import tyro
from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoTokenizer

from benchmarks.entry import ENTRIES
from benchmarks.processes import peak_memory
from benchmarks.workloads import ALL_WORKLOADS, MODEL, WORKLOADS, Row, Workload
from trl_ext.data.encoding import EncodedRow, Encoder, EncodingOptions
from trl_ext.engine.tree import fold


def matmul_rate(bf16: bool) -> float:
    """The best rate of this machine, in FLOP a second."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    size = 8192 if device == "cuda" else 2048
    matrix, seconds = torch.randn(size, size, device=device, dtype=torch.bfloat16 if bf16 else torch.float32), []
    for _ in range(20):
        start = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds)


def useful_flop(rows: list[Row], tokenizer: Any, workload: Workload) -> float:
    """The weight multiplies that the result needs: each row's prompt once, and the head at scored tokens alone."""
    config = AutoConfig.from_pretrained(MODEL)
    width = config.hidden_size
    attention = 2 * width * config.head_dim * (config.num_attention_heads + config.num_key_value_heads)
    body = config.num_hidden_layers * (attention + 3 * width * config.intermediate_size)
    weights = 0
    for row in Encoder(tokenizer, EncodingOptions(max_length=None)).encode(rows):
        assert isinstance(row, EncodedRow)
        weights += body * len(fold([sequence.tokens for sequence in row.sequences]).tokens)
        if workload.method != "Reward":
            weights += width * config.vocab_size * sum(sequence.num_scored for sequence in row.sequences)
    passes = 3 + (workload.method in ("DPO", "KTO")) - workload.lora  # frozen weights get no gradient
    return 2 * passes * weights


def run_entry(workload: str, entry: str, rows: list[Row], memory_cap: float) -> dict[str, float] | None:
    """With a cold cache. Returns `None` if the entry passes the memory cap."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "rows.json").write_text(json.dumps(rows), encoding="utf-8")
        command = [sys.executable, "-m", "benchmarks.entry", workload, entry, folder / "rows.json", folder / "out.json"]
        # The model is on disk by now, so no entry waits for the network.
        if (peak := peak_memory(command, folder, memory_cap, HF_HUB_OFFLINE="1")) > memory_cap:
            return None
        result = json.loads((folder / "out.json").read_bytes())
        return result | {"gigabytes": result["cuda_bytes"] / 1e9 or peak}


def report(results: dict[str, list[Any]], flop: float | None, rate: float) -> None:
    """`flop` is known for fixed rows of text alone. Online work is reported by its phases."""
    times = {entry: [run["seconds"] for run in runs] for entry, runs in results.items() if all(runs)}
    best = min((median(seconds) for entry, seconds in times.items() if ENTRIES[entry].library == "trl"), default=None)
    is_online = any("generation" in (run or {}) for runs in results.values() for run in runs)
    last = "Generation + update | Tokens sampled" if is_online else "Share of matmul rate | Loss"
    print(f"| Entry | Seconds (range) | Against TRL's best | Peak GB | {last} |\n" + "|---" * 6 + "|")
    for entry, runs in results.items():
        if entry not in times:
            print(f"| {entry} | over the memory cap | | | | |")
            continue
        middle = {name: median(run[name] for run in runs) for name in runs[0]}
        spread = f" ({min(times[entry]):.1f} to {max(times[entry]):.1f})" if len(runs) > 1 else ""
        if is_online:
            last = f"{middle['generation']:.1f} + {middle['update']:.1f} | {middle['tokens']:.0f}"
        else:
            last = (f"{flop / middle['seconds'] / rate:.0%}" if flop else "") + f" | {middle['loss']:.4f}"
        ratio, peak = f"{best / middle['seconds']:.2f}" if best else "", max(run["gigabytes"] for run in runs)
        print(f"| {entry} | {middle['seconds']:.1f}{spread} | {ratio} | {peak:.1f} | {last} |", flush=True)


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
    for model in {MODEL, *(ALL_WORKLOADS[name].model for name in workloads)}:
        snapshot_download(model, allow_patterns=["*.json", "*.safetensors", "*.txt"])
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    for name in workloads:
        workload = ALL_WORKLOADS[name]
        rows, rate = workload.rows(data, tokenizer), matmul_rate(workload.bf16)
        results: dict[str, list[Any]] = {entry: [] for entry in entries if ENTRIES[entry].can_run(workload)}
        for _ in range(repeats):
            for entry, runs in results.items():
                if all(runs):
                    runs.append(run_entry(name, entry, rows, memory_cap))
                    print(f"{name}: {entry}: {runs[-1]}", file=sys.stderr)
        print(f"\n{workload.method}, {name}. Matrix multiply: {rate / 1e9:.0f} GFLOP/s\n")
        is_counted = workload.method != "GRPO" and workload.model == MODEL
        report(results, useful_flop(rows, tokenizer, workload) if is_counted else None, rate)


if __name__ == "__main__":
    tyro.cli(main)
