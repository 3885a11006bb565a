"""The comparison in docs/evaluate.md."""

import subprocess
import sys
from pathlib import Path

import tyro

from benchmarks.learning import read_pairs
from benchmarks.workloads import MODEL
from trl_ext.data.convert import new_file, write_rows

FLAGS = """--methods dpo,ipo,simpo,orpo,kto,sft --eval_split 0.5 --num_train_epochs 1 --per_device_train_batch_size 4
--learning_rate 2e-5 --activation_checkpointing false --max_new_tokens 64 --shown_answers 4"""


def main(data: Path, pairs: int = 128, output_dir: Path = Path("outputs/comparison")) -> None:
    """Compare six methods on the shortest GSM8K pairs."""
    with new_file(path := output_dir / "pairs.jsonl") as file:
        write_rows(file, sorted(read_pairs(data), key=lambda pair: len(str(pair)))[:pairs])
    given = ["--model_name_or_path", MODEL, "--dataset_name", str(path), "--output_dir", str(output_dir)]
    sys.exit(subprocess.call([sys.executable, "-m", "trl_ext", "compare", *given, *FLAGS.split()]))


if __name__ == "__main__":
    tyro.cli(main)
