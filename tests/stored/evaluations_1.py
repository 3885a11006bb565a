"""What `evaluations_1.tar.xz` holds. To write it, run this file in an empty folder with release e8a4408 on the path."""

import shutil
from pathlib import Path

from tests.commands import write_jsonl
from tests.text import make_rows
from tests.training import save_tiny
from trl_ext.cli.main import main

MEASURING = ["--max_new_tokens", "3", "--precision", "float32"]
EVAL = ["eval", "race/runs/dpo-seed=42", "--dataset_name", "test.jsonl", "--output_dir", "measured", *MEASURING]
COMPARE = [
    *("compare", "--methods", "dpo,sft", "--model_name_or_path", "model", "--dataset_name", "pairs.jsonl"),
    *("--output_dir", "race", "--eval_split", "0.25", "--max_steps", "2", "--bf16", "false", *MEASURING),
]

if __name__ == "__main__":
    save_tiny("model", hidden_size=8, intermediate_size=8, num_hidden_layers=1, initializer_range=0.3)
    write_jsonl(Path("pairs.jsonl"), make_rows("chat_pair", 16))
    write_jsonl(Path("test.jsonl"), make_rows("chat_pair", 4, seed=1))
    main(COMPARE)
    main(EVAL)
    shutil.make_archive(str(Path(__file__).with_suffix("")), "xztar")
