"""The files of evaluations and comparisons. Reading them needs no model library."""

from pathlib import Path
from typing import Any

from trl_ext.runs.files import read_versioned

FORMAT_VERSION = 1
SUMMARY, ROWS, COMPARISON = "evaluation.json", "rows.jsonl", "comparison.json"
BENCHMARKS, BENCHMARK_ROWS = "benchmarks.json", "benchmark_rows.jsonl"  # beside those of an evaluation
INPUTS = "inputs.json"  # in each run of a comparison
IN_A_RUN = "evaluation"  # the folder


def read_evaluation(folder: Path) -> dict[str, Any]:
    return read_versioned(folder / SUMMARY, FORMAT_VERSION)


def read_benchmarks(folder: Path) -> dict[str, Any]:
    return read_versioned(folder / BENCHMARKS, FORMAT_VERSION)


def read_comparison(folder: Path) -> dict[str, Any]:
    return read_versioned(folder / COMPARISON, FORMAT_VERSION)
