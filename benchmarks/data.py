"""How reading and tokenising grow with the number of rows, and tokenising against TRL's preparation."""

import json
import os
import random
import sys
import tempfile
import time
from importlib import import_module
from pathlib import Path

import psutil
import tyro

from benchmarks.workloads import MODEL, say

WORDS = "the a of to and in is it that for on with as was at by river stone market winter engine letter".split()  # noqa: SIM905


def write_pairs(path: Path, count: int, words: int, chat: bool) -> None:
    rng = random.Random(0)
    with path.open("w", encoding="utf-8") as file:
        for number in range(count):
            row = {}
            for name, role in {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}.items():
                text = " ".join([name, str(number), *rng.choices(WORDS, k=rng.randint(words // 2, words))])
                row[name] = [say(role, text)] if chat else text
            file.write(json.dumps(row) + "\n")


def measure(code: str, *arguments: object) -> tuple[str, float, float]:
    """Run in a new process with cold caches. Returns its last line, its seconds and its peak GB, mapped files apart."""
    with tempfile.TemporaryDirectory() as cache, tempfile.TemporaryFile("w+", encoding="utf-8") as output:
        environment = os.environ | {"TRL_EXT_CACHE": cache, "HF_DATASETS_CACHE": cache, "TQDM_DISABLE": "1"}
        start, peak = time.perf_counter(), 0
        process = psutil.Popen([sys.executable, "-c", code, *map(str, arguments)], env=environment, stdout=output)
        while process.poll() is None:
            memory = process.memory_info()
            peak = max(peak, memory.rss - getattr(memory, "shared", 0))
            time.sleep(0.05)
        if process.returncode:
            sys.exit(process.returncode)
        output.seek(0)
        return output.read().splitlines()[-1], time.perf_counter() - start, peak / 1e9


def time_constructor(library_name: str, path: str) -> None:
    """With a tiny model, so that nearly all of the time is the data's."""
    from datasets import load_dataset
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

    library, tokenizer = import_module(library_name), AutoTokenizer.from_pretrained(MODEL)
    config = LlamaConfig(vocab_size=len(tokenizer), hidden_size=32, intermediate_size=8, num_hidden_layers=1)
    model, reference = LlamaForCausalLM(config), LlamaForCausalLM(config)
    dataset = load_dataset("json", data_files=path, split="train")
    with tempfile.TemporaryDirectory() as folder:
        args = library.DPOConfig(folder, use_cpu=True)
        for rows in (dataset.select(range(8)), dataset):  # the first round does the imports
            start = time.perf_counter()
            library.DPOTrainer(model, reference, args, train_dataset=rows, processing_class=tokenizer)
        print(time.perf_counter() - start)


def time_tokenising(path: str) -> None:
    from transformers import AutoTokenizer

    from trl_ext.data import load_dataset
    from trl_ext.data.encoding import Encoder, EncodingOptions
    from trl_ext.data.examples import Reader
    from trl_ext.data.prepared import prepare

    encoder, start = Encoder(AutoTokenizer.from_pretrained(MODEL), EncodingOptions(1024)), time.perf_counter()
    prepare(load_dataset(path), Reader("preference"), encoder)
    print(time.perf_counter() - start)


def call(function: str, *arguments: object) -> tuple[float, float]:
    seconds, _, peak = measure(f"import sys, benchmarks.data as d; d.{function}(*sys.argv[1:])", *arguments)
    return float(seconds), peak


def main(sizes: tuple[int, ...] = (100_000, 1_000_000), pairs: int = 50_000) -> None:
    print("| Work | Rows | Seconds | Peak GB |\n" + "|---" * 4 + "|")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "pairs.jsonl"
        for size in sizes:
            write_pairs(path, size, words=12, chat=False)
            _, seconds, peak = measure(
                "from trl_ext.cli.main import main; main()", "data", "check", path, "--task", "preference"
            )
            print(f"| `data check` | {size:,} | {seconds:.1f} | {peak:.2f} |", flush=True)
            seconds, peak = call("time_tokenising", path)
            print(f"| Checking and tokenising | {size:,} | {seconds:.1f} | {peak:.2f} |", flush=True)
        for chat in (True, False) if pairs else ():
            write_pairs(path, pairs, words=100, chat=chat)
            for library in ("trl", "trl_ext"):
                seconds, peak = call("time_constructor", library, path)
                kind = "chat" if chat else "plain"
                print(f"| `{library}.DPOTrainer(...)`, {kind} | {pairs:,} | {seconds:.1f} | {peak:.2f} |", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
