"""Task files for lm-eval, on made-up documents."""

import random

import yaml

from tests.commands import write_jsonl
from tests.text import WORDS

QUESTION = {"doc_to_text": "Q:{{question}}\nA:"}
CHOICE = QUESTION | {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "label"}
WRITING = QUESTION | {"output_type": "generate_until", "doc_to_target": "{{choices[label]}}"}


def metrics(*names):
    return {"metric_list": [{"metric": name} for name in names]}


TASKS = {
    "pick": CHOICE | metrics("acc", "acc_norm"),
    "pick_few": CHOICE | metrics("acc") | {"test_split": "train", "num_fewshot": 0},
    "pick_after_the_same": CHOICE | metrics("acc") | {"fewshot_config": {"sampler": "first_n"}},
    "next_word": QUESTION
    | {"output_type": "loglikelihood", "doc_to_target": "{{choices[0]}}"}
    | metrics("perplexity", "acc"),
    "write": WRITING | metrics("exact_match") | {"generation_kwargs": {"until": ["e", "ss", " b"], "max_gen_toks": 12}},
    "translate": WRITING | metrics("chrf") | {"generation_kwargs": {"until": [], "max_gen_toks": 4}},
    "read": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "{{question * 5}}"}
    | metrics("word_perplexity", "bits_per_byte"),
    "unsafe": WRITING | metrics("exact_match") | {"unsafe_code": True},
}
GROUPS = {
    "by_size": {"task": ["pick", "pick_few"], "aggregate_metric_list": [{"metric": "acc", "weight_by_size": True}]},
    "alike": {"task": ["pick", "pick_few"], "aggregate_metric_list": [{"metric": "acc", "weight_by_size": False}]},
    "partly_unsafe": {"task": ["pick", "inner"]},
    "inner": {"task": [{"task": "write", "unsafe_code": True}]},
}


def write_tasks(folder):
    rng = random.Random(0)

    def words(most):
        return " ".join(rng.choices(WORDS, k=rng.randint(1, most)))

    def documents(count):
        return [
            {"question": f" {words(12)}", "choices": [words(3) for _ in range(4)], "label": rng.randrange(4)}
            for _ in range(count)
        ]

    files = {
        split: str(write_jsonl(folder / f"{split}.jsonl", documents(n))) for split, n in (("train", 6), ("test", 12))
    }
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": files, "cache_dir": str(folder / "cache")}}
    splits = {"training_split": "train", "fewshot_split": "train", "test_split": "test"}
    everything = {name: {"task": name} | data | splits | settings for name, settings in TASKS.items()}
    for name, settings in (everything | {name: {"group": name} | it for name, it in GROUPS.items()}).items():
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(settings), encoding="utf-8")
    return folder
