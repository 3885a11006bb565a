"""From a PDF to data, a trained model and an evaluation: `python examples/documents.py manual.pdf "TASK"`."""

import subprocess
import sys
from pathlib import Path

import tyro

STUDENT = "HuggingFaceTB/SmolLM2-135M-Instruct"


def trl_ext(*arguments: object) -> None:
    """Each in a process of its own, so that the teacher's memory is free again for training."""
    if status := subprocess.call([sys.executable, "-m", "trl_ext", *map(str, arguments)]):
        sys.exit(status)


def main(pdf: Path, task: str, /, rows: int = 64, output_dir: Path = Path("outputs/documents")) -> None:
    """Teach a small model to answer briefly from the passages of a document. A second run goes on with the first."""
    data, model = output_dir / "data", output_dir / "model"
    trl_ext(
        *("synth", Path(__file__).with_suffix(".yaml")),
        *("--task", task, "--documents", pdf, "--rows", rows, "--output_dir", data),
    )
    trl_ext(
        *("sft", "--model_name_or_path", STUDENT, "--dataset_name", data / "sft", "--output_dir", model),
        *("--learning_rate", 1e-4, "--per_device_train_batch_size", 4, "--resume_from_checkpoint", "auto"),
    )
    trl_ext("eval", model, "--dataset_name", data / "sft", "--max_new_tokens", 96)


if __name__ == "__main__":
    tyro.cli(main)
