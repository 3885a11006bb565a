"""Any valid examples, in any layout and format, read back the same; and no damage gives a crash."""

import csv
import gzip
import io
import json
import os
import random

import openpyxl
import pyarrow as pa
import pyarrow.parquet
import pytest

from tests.reading import examples
from tests.text import INPUTS, assistant, user
from trl_ext import InputError
from trl_ext.data import load_dataset
from trl_ext.data.audit import audit

PIECES = [
    "NA",
    "007",
    "1.50",
    "null",
    " ",
    "\n",
    "\t",
    ",",
    ";",
    '"',
    "'",
    "\\",
    "é",
    "€",
    "猫",
    "🐱",
    "[",
    "{",
    "\u2028",
    "text",
]


def phrase(rng):
    pieces = [*rng.choices(PIECES, k=rng.randint(0, 4)), rng.choice(PIECES[:4])]
    rng.shuffle(pieces)
    return "".join(pieces)


def context(rng):
    return [(assistant if turn % 2 else user)(phrase(rng)) for turn in range(rng.choice([1, 3]))]


def sharegpt(messages):
    return [{"from": {"user": "human", "assistant": "gpt"}[m["role"]], "value": m["content"]} for m in messages]


def transcript(messages):
    return "".join(f"\n\n{'Human' if m['role'] == 'user' else 'Assistant'}: {m['content']}" for m in messages)


def alpaca(row):
    *history, question, answer = (message["content"] for message in row["messages"])
    return {"instruction": question, "input": "", "output": answer, "history": [history] if history else []}


FAMILIES = [
    (
        "sft",
        lambda rng: {"prompt": phrase(rng), "completion": phrase(rng)},
        [
            lambda row: {"question": row["prompt"], "answer": row["completion"]},
            lambda row: {"Input": row["prompt"], "Output": row["completion"]},
        ],
    ),
    (
        "sft",
        lambda rng: {"messages": [*context(rng), assistant(phrase(rng))]},
        [
            lambda row: {"conversations": sharegpt(row["messages"])},
            alpaca,
        ],
    ),
    (
        "preference",
        lambda rng: {
            "prompt": context(rng),
            "chosen": [assistant(phrase(rng))],
            "rejected": [assistant(phrase(rng) + "!")],
        },
        [
            lambda row: {side: row["prompt"] + row[side] for side in ("chosen", "rejected")},
            lambda row: {side: transcript(row["prompt"] + row[side]) for side in ("chosen", "rejected")},
            lambda row: (
                {"conversations": sharegpt(row["prompt"])}
                | {side: sharegpt(row[side])[0] for side in ("chosen", "rejected")}
            ),
            lambda row: {
                "input": {"messages": row["prompt"]},
                "preferred_output": row["chosen"],
                "non_preferred_output": row["rejected"],
            },
        ],
    ),
    (
        "unpaired",
        lambda rng: {"prompt": phrase(rng), "completion": phrase(rng), "label": rng.random() < 0.5},
        [
            lambda row: row | {"label": "yes" if row["label"] else "no"},
        ],
    ),
    (
        "prompt",
        lambda rng: {"prompt": context(rng), "answer": phrase(rng)},
        [
            lambda row: {"prompt": row["prompt"], "reward_model": {"ground_truth": row["answer"]}},
        ],
    ),
    ("text", lambda rng: {"text": phrase(rng)}, []),
]


def write(rows, suffix, folder, rng):
    path = folder / f"rows{suffix}"
    cells = [
        list(rows[0]),
        *([cell if isinstance(cell, str) else json.dumps(cell) for cell in row.values()] for row in rows),
    ]
    if suffix == ".parquet":
        pyarrow.parquet.write_table(pa.Table.from_pylist(rows), path)
    elif suffix == ".xlsx":
        book = openpyxl.Workbook()
        for row in cells:
            book.active.append(row)
        book.save(path)
    else:
        text = io.StringIO()
        if suffix == ".json":
            json.dump(rows, text, indent=rng.choice([None, 2]), ensure_ascii=rng.random() < 0.5)
        elif suffix == ".jsonl":
            text.writelines(json.dumps(row, ensure_ascii=False) + rng.choice(["\n", "\r\n", "\n\n"]) for row in rows)
        else:
            delimiter = "\t" if suffix == ".tsv" else rng.choice(",;")
            csv.writer(text, delimiter=delimiter, quoting=rng.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL])).writerows(
                cells
            )
        content = text.getvalue().encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"]))
        if rng.random() < 0.3:
            path, content = path.with_name(f"{path.name}.gz"), gzip.compress(content)
        path.write_bytes(content)
    return path


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("suffix", [".jsonl", ".json", ".csv", ".tsv", ".xlsx", ".parquet"])
def test_examples_survive_every_layout_and_format(suffix, seed, tmp_path):
    rng = random.Random(f"{suffix}{seed}")
    for task, make, layouts in FAMILIES:
        want = [make(rng) for _ in range(rng.randint(1, 6))]
        for layout in (dict, *layouts):
            assert examples(write([layout(row) for row in want], suffix, tmp_path, rng), task) == want


def damage_bytes(content, rng):
    content = bytearray(content)
    for _ in range(rng.randint(1, 4)):
        start = rng.randrange(len(content) + 1)
        content[start : start + rng.choice([0, 1, 1, 30])] = rng.choice(
            [b"", rng.randbytes(1), *(b"%c" % c for c in b'"{}[],;\n\0\\')]
        )
    return content


def damage_value(value, rng):
    if not value or not isinstance(value, dict | list) or rng.random() < 0.15:
        return rng.choice([None, "", "x", 0, 1.5, True, [], {}, [None], [[]], [{}], {"role": []}, "[1]", "\ud83d"])
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    value[key] = damage_value(value[key], rng)
    return value


def test_damage_is_named_and_never_a_crash(tmp_path):
    """TRL_EXT_FUZZ_CASES makes a longer run of it."""
    samples, outcomes = sorted(INPUTS.iterdir()), set()
    for case in range(int(os.environ.get("TRL_EXT_FUZZ_CASES", "600"))):
        rng = random.Random(case)
        sample = rng.choice(samples)
        data = tmp_path / sample.name
        data.write_bytes(damage_bytes(sample.read_bytes(), rng))
        if case % 2:
            rows = [row for _, _, row in load_dataset(sample).rows()]
            extra = rng.choice(
                [
                    "tools",
                    "system",
                    "history",
                    "label",
                    "completions",
                    "score",
                    "chat_template_kwargs",
                    "input_ids",
                    "id",
                ]
            )
            data = [damage_value(row | {extra: None} if isinstance(row, dict) else row, rng) for row in rows]
        try:
            report = audit(load_dataset(data), rng.choice(["sft", "preference", "unpaired", "prompt", "text"]))
            outcomes.add("bad rows" if report["bad_rows"] else "read")
        except InputError:
            outcomes.add("refused")
    assert outcomes == {"read", "bad rows", "refused"}
