"""The memory that `trl-ext plan` expects, against that of a real run. See docs/automation.md."""

import json
import sys
import tempfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import tyro
from transformers import AutoTokenizer

from benchmarks.processes import peak_memory
from benchmarks.work import Row
from benchmarks.workloads import MODEL, long_pairs, questions, web_text
from trl_ext.automation.planning import PlanConfig, plan
from trl_ext.data.convert import new_file, write_rows

LARGER = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
SETTINGS = {
    "sft": (MODEL, PlanConfig("sft", 512, "full")),
    "dpo-lora": (MODEL, PlanConfig("dpo", 512, "lora")),
    "dpo-lora-loose": (MODEL, PlanConfig("dpo", 512, "lora")),
    "grpo": (MODEL, PlanConfig("grpo", 160, "full")),
    "grpo-loose": (MODEL, PlanConfig("grpo", 160, "full")),
    "larger-lora": (LARGER, PlanConfig("sft", 256, "lora", cpu_memory=12)),
}
STEPS = 2


def varied(completion_ids: list[list[int]]) -> list[float]:
    """A group with equal rewards would be left out of the pass."""
    return [float(sum(ids) % 97) for ids in completion_ids]


def workload(name: str, data: Path, tokenizer: Any) -> tuple[Iterator[Row], int]:
    """The rows, and how many make a step. They fill packs of 1,024 tokens, and the loose ones about 3/4 of each."""
    text = data / "c4_demo.jsonl"
    match name:
        case "sft":
            return web_text(text, tokenizer, 504), 4
        case "dpo-lora":
            return long_pairs(text, tokenizer, 336), 4
        case "dpo-lora-loose":
            return long_pairs(text, tokenizer, 504), 2
        case "grpo":
            return ({"prompt": row["text"]} for row in web_text(text, tokenizer, 134)), 8
        case "grpo-loose":
            return questions(data / "gsm8k_train_2000.jsonl"), 8
        case _:
            return web_text(text, tokenizer, 248), 4  # one pack, which takes minutes


def main(data: Path, settings: tuple[str, ...] = tuple(SETTINGS)) -> None:
    """Train two steps under each plan.

    Args:
        data: The folder with the data files.
        settings: Which to run.
    """
    for name in settings:
        model, config = SETTINGS[name]
        planned, (rows, count) = plan(model, config), workload(name, data, AutoTokenizer.from_pretrained(model))
        options: dict[str, Any] = {"per_device_train_batch_size": count}
        if config.method == "grpo":
            options = {"reward_funcs": ["benchmarks.memory.varied"], "max_completion_length": 16}
        with tempfile.TemporaryDirectory() as scratch:
            with new_file(path := Path(scratch, "rows.jsonl")) as file:
                write_rows(file, islice(rows, STEPS * count))
            options |= {"dataset_name": str(path), "output_dir": f"{scratch}/run", "max_steps": STEPS}
            Path(scratch, "plan.yaml").write_text(json.dumps(planned.settings | options), encoding="utf-8")
            command = [sys.executable, "-m", "trl_ext", config.method, "--config", f"{scratch}/plan.yaml"]
            peak = peak_memory([*command, "--save_strategy", "no"], Path(scratch))
        expected = sum(planned.memory.values())
        print(f"| {name} | {expected:.2f} | {peak:.2f} | {expected / peak - 1:+.0%} |", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
