"""How the built-in rewards agree with GSM8K's marked solutions and HumanEval's reference code."""

import gzip
import json
import time
from pathlib import Path
from typing import Any

import tyro

from trl_ext import rewards

SOLVERS = ("6b_finetuning", "6b_verification", "175b_finetuning", "175b_verification")


def report(title: str, reward: Any, wanted: list[float], **inputs: list[Any]) -> None:
    start = time.perf_counter()
    scores = reward(**inputs)
    agreed = sum(score == want for score, want in zip(scores, wanted, strict=True))
    share = f"{agreed:,} of {len(wanted):,} ({agreed / len(wanted):.2%})"
    print(f"| `{reward.__name__}` | {title} | {share} | {time.perf_counter() - start:.1f} s |", flush=True)


def gsm8k(path: Path) -> None:
    rows = list(map(json.loads, path.read_text(encoding="utf-8").splitlines()))
    solutions = [row[solver] for row in rows for solver in SOLVERS]
    gold = [row["ground_truth"].rpartition("A:")[2].strip() for row in rows for _ in SOLVERS]
    texts, marks = [each["solution"] for each in solutions], [float(each["is_correct"]) for each in solutions]
    for reward in (rewards.gsm8k, rewards.math):
        report("GSM8K solutions agree with `is_correct`", reward, marks, completions=texts, answer=gold)


def humaneval(path: Path) -> None:
    rows = list(map(json.loads, gzip.decompress(path.read_bytes()).splitlines()))
    columns = {"prompts": "prompt", "answer": "test", "entry_point": "entry_point"}
    inputs = {name: [row[field] for row in rows] for name, field in columns.items()}
    solutions = [row["canonical_solution"] for row in rows]
    report("HumanEval solutions pass", rewards.code, [1] * len(rows), completions=solutions, **inputs)
    for title, body in {
        "Empty bodies fail": "    pass",
        "`sys.exit(0)` fails": "    import sys\n    sys.exit(0)",
        "`os._exit(0)` fails": "    import os\n    os._exit(0)",
        "`unittest.mock.ANY` fails": "    from unittest.mock import ANY\n    return ANY",
    }.items():
        report(title, rewards.code, [0] * len(rows), completions=[body] * len(rows), **inputs)


def main(data: Path) -> None:
    """Print the table in docs/rewards.md.

    Args:
        data: The folder with gsm8k_model_solutions.jsonl and HumanEval.jsonl.gz.
    """
    print("| Reward | Check | Result | Time |\n|---|---|---|---|")
    gsm8k(data / "gsm8k_model_solutions.jsonl")
    humaneval(data / "HumanEval.jsonl.gz")


if __name__ == "__main__":
    tyro.cli(main)
