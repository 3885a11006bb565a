"""The memory that `trl-ext plan` expects, against that of a real run. See docs/automation.md."""

import json
import sys
import tempfile
from itertools import islice
from pathlib import Path

import tyro
from transformers import AutoTokenizer

from benchmarks.processes import peak_memory
from benchmarks.workloads import MODEL, long_pairs, questions, web_text
from trl_ext.automation.planning import PlanConfig, plan
from trl_ext.data.convert import new_file, write_rows

LARGER = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
SETTINGS = {
    "sft": (MODEL, PlanConfig("sft", 512, "full")),
    "dpo": (MODEL, PlanConfig("dpo", 512, "full")),
    "dpo-lora": (MODEL, PlanConfig("dpo", 512, "lora")),
    "grpo": (MODEL, PlanConfig("grpo", 160, "full")),
    "grpo-short": (MODEL, PlanConfig("grpo", 160, "full")),
    "larger-lora": (LARGER, PlanConfig("sft", 256, "lora", cpu_memory=12)),
}
STEPS = 2
FULL_PROMPT = 134  # with 8 completions of 16 tokens each, four such prompts fill a pack


def varied(completion_ids: list[list[int]]) -> list[float]:
    """A group with equal rewards would be left out of the pass."""
    return [float(sum(ids) % 97) for ids in completion_ids]


def main(data: Path, settings: tuple[str, ...] = tuple(SETTINGS)) -> None:
    """Train two steps under each plan, with rows that fill its packs.

    Args:
        data: The folder with the data files.
        settings: Which to run.
    """
    for name in settings:
        model, config = SETTINGS[name]
        planned, tokenizer = plan(model, config), AutoTokenizer.from_pretrained(model)
        if config.method == "grpo":
            texts = web_text(data / "c4_demo.jsonl", tokenizer, FULL_PROMPT)
            rows, count = ({"prompt": row["text"]} for row in texts), 8
            if name == "grpo-short":
                rows = questions(data / "gsm8k_train_2000.jsonl")
            options = {"reward_funcs": ["benchmarks.memory.varied"], "max_completion_length": 16}
        else:
            read, count = (long_pairs, 2) if config.method == "dpo" else (web_text, 2048 // config.max_length)
            count //= 2 if model == LARGER else 1  # one pack, which takes minutes
            rows = read(data / "c4_demo.jsonl", tokenizer, config.max_length - 8)
            options = {"per_device_train_batch_size": count}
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
