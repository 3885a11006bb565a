"""Race our lm-eval model against its own `hf` model on 5-shot multiple choice. docs/performance.md gives the method."""

import json
import random
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import lm_eval
import torch
import tyro
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

from benchmarks.workloads import MODEL
from trl_ext.evaluation.benchmarks.model import EngineLM

FILES = {"train": "gsm8k_train_2000.jsonl", "test": "gsm8k_test.jsonl"}
SHOTS = 5
ANSWERS = {"doc_to_text": "Question: {{question}}\nAnswer:", "doc_to_choice": "choices"}
LETTERS = {
    "doc_to_text": "{{question}}\n{% for it in choices %}{{'ABCD'[loop.index0]}}. {{it}}\n{% endfor %}Answer:",
    "doc_to_choice": ["A", "B", "C", "D"],
}
FORMS = {
    "answers": ANSWERS,  # as in ARC and HellaSwag: each question draws its own examples
    "letters": LETTERS | {"fewshot_config": {"sampler": "first_n"}},  # as in MMLU: all have the same examples
    "drawn_letters": LETTERS,  # here nothing is left to share
}


class Timing(NamedTuple):
    seconds: float
    processor_seconds: float
    logps: torch.Tensor


def write_questions(source: Path, target: Path) -> str:
    """Each problem with its own result and those of three others."""
    rows, rng = [json.loads(line) for line in source.read_bytes().splitlines()], random.Random(0)
    results = [row["answer"].rpartition("#### ")[2] for row in rows]
    with target.open("w", encoding="utf-8") as file:
        for row, result in zip(rows, results, strict=True):
            choices, label = rng.sample(sorted(set(results) - {result}), 3), rng.randrange(4)
            choices.insert(label, result)
            file.write(json.dumps({"question": row["question"], "choices": choices, "label": label}) + "\n")
    return str(target)


def timed(model: Any, loaded: dict[str, Any], documents: int) -> Timing:
    ((name, task),) = loaded["tasks"].items()
    task.set_fewshot_seed(1234)
    began, used = time.perf_counter(), time.process_time()
    results = lm_eval.evaluate(lm=model, task_dict=loaded, limit=documents, bootstrap_iters=0)
    logps = [[logp for logp, _ in sample["filtered_resps"]] for sample in results["samples"][name]]
    return Timing(time.perf_counter() - began, time.process_time() - used, torch.tensor(logps))


def main(
    data: Path,
    forms: tuple[str, ...] = tuple(FORMS),
    documents: int = 16,
    batch_sizes: tuple[int, ...] = (1, 4, 16),
    threads: int = 1,
) -> None:
    """Print each entry's time in float32, and how far its log-probabilities are from ours.

    Args:
        data: The folder with the data files.
        forms: Of answers, letters and drawn_letters.
        documents: Questions, each with four choices.
        batch_sizes: For the `hf` model.
        threads: For torch.
    """
    if missing := [name for name in FILES.values() if not (data / name).exists()]:
        sys.exit(f"{data} lacks {missing[0]}. docs/performance.md says where to get it.")
    torch.set_num_threads(threads)
    ours = EngineLM(MODEL, precision="float32")
    theirs = HFLM(MODEL, dtype="float32", device=str(ours.device))
    used = time.process_time()
    _ = ours.local.engine
    print(f"The engine's self-check, which is not in the table, took {time.process_time() - used:.1f} s.\n")
    for model in (ours, theirs):  # the first pass reads the weights from disk
        model._loglikelihood_tokens([(None, list(range(100, 132)), [100])], disable_tqdm=True)
    print("| Form | Entry | Seconds | Processor seconds | Times ours | Largest gap |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        files = {split: write_questions(data / name, Path(folder, name)) for split, name in FILES.items()}
        task = {"dataset_path": "json", "dataset_kwargs": {"data_files": files, "cache_dir": folder}}
        task |= {"training_split": "train", "fewshot_split": "train", "test_split": "test", "num_fewshot": SHOTS}
        task |= {"output_type": "multiple_choice", "doc_to_target": "label", "metric_list": [{"metric": "acc"}]}
        for form in forms:
            loaded = TaskManager(include_defaults=False).load([{"task": form} | task | FORMS[form]])
            timings = {"trl-ext": (own := timed(ours, loaded, documents))}
            for size in batch_sizes:
                theirs.batch_size_per_gpu = size
                timings[f"hf, batch {size}"] = timed(theirs, loaded, documents)
            for name, (seconds, used, logps) in timings.items():
                ratio, gap = used / own.processor_seconds, (logps - own.logps).abs().max()
                print(f"| {form} | {name} | {seconds:.1f} | {used:.1f} | {ratio:.2f} | {gap:.0e} |", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
