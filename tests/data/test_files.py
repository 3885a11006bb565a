"""Files as people save them."""

import csv
import gzip
import io
import json
import random
import re

import pandas as pd
import pytest
from datasets import Dataset, DatasetDict

from tests.reading import examples, read
from tests.text import INPUTS
from trl_ext import InputError
from trl_ext.data import load_dataset
from trl_ext.data.files import json_rows, limits
from trl_ext.data.problems import RowError

ROWS = [{"prompt": "Größe; in €?", "completion": " 007 "}, {"prompt": 'Say "NA",\nplease', "completion": "NA"}]
CLEAN = {
    "pref_text": "preference",
    "pref_chat": "preference",
    "sft_text": "sft",
    "sft_chat": "sft",
    "prompt_text": "prompt",
    "prompt_chat": "prompt",
}


def table(rows=ROWS, header=("prompt", "completion"), above=(), **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([*above, header, *(row.values() for row in rows)])
    return text.getvalue()


def lines(rows=ROWS):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def save(folder, name, content):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize("path", sorted(set(INPUTS.iterdir()) - set(INPUTS.glob("bad_*"))), ids=lambda path: path.name)
def test_each_sample_gives_its_familys_clean_rows(path):
    family = "_".join(path.stem.split("_")[:2])
    want = [json.loads(line) for line in (INPUTS / f"{family}.jsonl").read_text(encoding="utf-8").splitlines()]
    if "weight" in path.name:
        want[5]["messages"][1]["weight"] = 0
    assert examples(path, CLEAN[family]) == want


SAVED = {
    "bom.jsonl": lines().encode("utf-8-sig"),
    "joined.jsonl": b"".join(lines([row]).encode("utf-8-sig") for row in ROWS),
    "powershell.jsonl": lines().replace("\n", "\r\n").encode("utf-16"),
    "array.jsonl": json.dumps(ROWS, indent=1),
    "pretty.jsonl": "\n".join(json.dumps(row, indent=1) for row in ROWS),
    "lines.json": lines(),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "pandas.json": pd.DataFrame(ROWS).to_json(),
    "PACKED.JSON.GZ": gzip.compress(json.dumps(ROWS).encode()),
    "packed.csv.gz": gzip.compress(table().encode("utf-16")),
    "windows.csv": table(delimiter=";").encode("cp1252"),
    "unmarked.csv": table().encode("utf-16-be"),
    "mac.csv": table(lineterminator="\r", quoting=csv.QUOTE_ALL),
    "tabs.csv": table(delimiter="\t"),
    "tabs.tsv": table(delimiter="\t"),
    "hint.csv": "sep=;\r\n" + table(delimiter=";"),
    "title.csv": table(above=[["Answers, 2024", ""], ["Exported by", "Ann"], []]) + ",\r\n\r\n",
    "names.csv": table(header=(" Prompt", "COMPLETION ")),
    "index.csv": pd.DataFrame(ROWS).to_csv(),
    "spaced.csv": 'prompt, completion\nGröße; in €?, " 007 "\n"Say ""NA"",\nplease", NA\n',
}


@pytest.mark.parametrize("name", SAVED)
def test_ways_of_saving(name, tmp_path):
    rows = read(save(tmp_path, name, SAVED[name]), "sft")
    assert [(row.number, row.values, row.columns) for row in rows] == [(1, ROWS[0], {}), (2, ROWS[1], {})]


@pytest.mark.parametrize(
    "cells",
    [
        ['"Hi" she said', '5" nails'],
        ['"Veni"', '"It was', "fine", 'It is 12"', "ok"],
        ['"Veni"', "he said"],
        ['a 5" nail', '"Yes, sir"'],
    ],
)
def test_quotes_in_an_unquoted_tsv_are_text(cells, tmp_path):
    path = save(tmp_path, "a.tsv", "prompt\tcompletion\n" + "".join(f"Who?\t{cell}\n" for cell in cells))
    assert [row["completion"] for row in examples(path, "sft")] == cells


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("seed", range(10))
def test_a_quoted_tsv_reads_as_it_was_written(quoting, seed, tmp_path):
    rng = random.Random(seed)
    cells = ["plain", '"Veni"', '5"', "two\nlines", "def f():\n\treturn 1", "a, b", "a\tb"]
    rows = [{"prompt": rng.choice(cells), "completion": rng.choice(cells)} for _ in range(rng.randint(1, 4))]
    assert examples(save(tmp_path, "a.tsv", table(rows, delimiter="\t", quoting=quoting)), "sft") == rows


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1252", "« Il a été »"),
        ("cp1252", "It’s here"),
        ("cp1250", "Zażółć gęślą jaźń"),
        ("cp1251", "Привет, мир"),
        ("mac-roman", "Il a été fermé à Noël"),
        ("cp932", "日本の首都はどこですか。東京です。"),
    ],
)
def test_the_encoding_is_found_and_named(encoding, text, tmp_path, caplog):
    rows = [{"prompt": "Say it", "completion": text}]
    assert examples(save(tmp_path, "a.csv", table(rows).encode(encoding)), "sft") == rows
    (named,) = re.findall(r"is read as ([\w-]+)", caplog.text)
    assert text.encode(named) == text.encode(encoding)


@pytest.mark.parametrize("text", ["é", "a +AGEAYgBj- b", "\x1b$B$3$s\x1b(B", "\0a\ufffd", "# coding: latin-1 café"])
def test_utf8_is_never_taken_for_another_encoding(text, tmp_path, caplog):
    assert examples(save(tmp_path, "a.txt", text), "text") == [{"text": text}] and not caplog.text


def test_a_late_accent_is_found(tmp_path, monkeypatch):
    monkeypatch.setattr("trl_ext.data.files.text.BLOCK", 100)
    path = save(tmp_path, "a.txt", ("The weather is fine.\n" * 100 + "Zażółć gęślą jaźń\n").encode("cp1250"))
    assert examples(path, "text")[-1] == {"text": "Zażółć gęślą jaźń"}


def test_a_given_encoding_is_used_for_the_files_that_are_not_utf8(tmp_path):
    save(tmp_path, "a.txt", "ъ".encode("koi8-r"))
    save(tmp_path, "b.txt", "ъ")
    assert examples(tmp_path, "text", encoding="koi8-r") == [{"text": "ъ"}] * 2
    for encoding, words in [("ascii", "line 1, or is not in ascii"), ("ansi!", "no encoding"), ("hex", "no encoding")]:
        with pytest.raises(InputError, match=words):
            examples(tmp_path, "text", encoding=encoding)


def test_a_mapped_header_is_found_below_a_title(tmp_path):
    path = save(tmp_path, "a.csv", table(header=("Frage", "Antwort"), above=[["Stand", "Mai"]], delimiter=";"))
    assert examples(path, "sft", columns="prompt=frage,completion=Antwort") == ROWS


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.csv", "prompt,completion\na,b\nc,d,e\n", "row 2: it has 3 cells"),
        ("a.csv", "prompt,completion\na\n", "row 1: it ends before its `completion` cell"),
        ("a.csv", "prompt,completion\na,b\nprompt,completion\n", "row 2: it repeats the header"),
        ("a.csv", 'prompt,completion\na,b\nc,"d\ne,f\n', "line 3: a quoted cell"),
        ("a.csv", "prompt,prompt\na,b\n", "two columns named `prompt`"),
        ("a.csv", "Prompt,prompt,completion\na,b,c\n", "both read as `prompt`"),
        ("a.tsv", 'prompt\tcompletion\na\t"It was\nb\t12"\n', "line 2: a quote opens here"),
        (
            "a.csv",
            pd.DataFrame([{"prompt": [{"role": "user", "content": "a"}], "completion": "b"}]).to_csv(),
            "json.dumps",
        ),
        ("a.csv", (INPUTS / "pref_text.xlsx").read_bytes(), "right extension"),
        ("a.jsonl", lines().encode() + b'{"text": "\xe9"}', "damaged at line 3"),
        ("a.jsonl", '{"text": "a", "text": "b"}', "row 1: it has the key `text` twice"),
        ("a.jsonl", '{"text": "a"}\n{"text": ' + "[" * 101 + "]" * 101 + "}", "row 2: it is nested over 100"),
        ("a.json", "[" * 100_000, "nested over 100"),
        ("a.json", '[{"text": "a"}, {"text": "b"', "row 2: it is not valid JSON"),
        ("a.json", '[{"text": "a"}', "before the closing"),
        ("a.jsonl.gz", gzip.compress(lines().encode())[:-9], "Cannot read"),
        ("a.xlsx", b"text", "as a workbook"),
        ("a.parquet", b"text", "Cannot read"),
        ("a.xls", b"text", "Save it as one of"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_what_cannot_be_read_for_sure_is_named(name, content, words, tmp_path):
    with pytest.raises((InputError, RowError), match=words) as error:
        read(save(tmp_path, name, content), "sft")
    assert name in str(error.value)


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.txt", "a.parquet"])
def test_a_row_past_the_size_limit_is_refused(name, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "ROW_SIZE", 1000)
    monkeypatch.setattr(json_rows, "BLOCK", 100)
    row = {"text": "a" * 5000}
    content = {"a.jsonl": lines([row]), "a.json": json.dumps([row]), "a.parquet": pd.DataFrame([row]).to_parquet()}
    with pytest.raises(InputError, match="over 1,000 characters"):
        read(save(tmp_path, name, content.get(name, "text\n" + row["text"])), "text")


def test_a_file_that_unpacks_without_end_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "ALWAYS_UNPACKED", 2**20)
    with pytest.raises(InputError, match="unpacks to over"):
        read(save(tmp_path, "a.jsonl.gz", gzip.compress(b"\n" * 2**23)), "text")


def test_plain_text(tmp_path):
    path = save(tmp_path, "a.txt", " one\r\ntwo\r\n\r\nthree\r\n")
    units = {None: [" one", "two", "three"], "paragraph": [" one\ntwo", "three"], "document": [" one\ntwo\n\nthree"]}
    for unit, texts in units.items():
        assert [row["text"] for row in examples(path, "text", sample_by=unit)] == texts


def test_folders_and_globs(tmp_path, caplog):
    for name in ("train/part-10.jsonl", "train/part-2.jsonl", "my_test.jsonl", "latest.jsonl", ".hidden.jsonl"):
        save(tmp_path, name, lines([{"text": name}]))
    save(tmp_path, "README.md", "About")

    def names(path, **options):
        return [row["text"] for row in examples(path, "text", **options)]

    parts = ["train/part-2.jsonl", "train/part-10.jsonl"]
    assert names(tmp_path) == names(tmp_path / "train") == names(f"{tmp_path}/**/part-*") == parts
    assert "not read for training: latest.jsonl, my_test.jsonl." in caplog.text
    assert names(tmp_path, split="test") == ["my_test.jsonl"]
    assert read(tmp_path, "text")[1].where.endswith("part-10.jsonl, row 1")
    for path, options, words in [
        (tmp_path / "train", {"split": "test"}, "only for: train"),
        (tmp_path / "*.jsonl", {}, "held-out files beside others: my_test.jsonl"),
        (tmp_path / "*.csv", {}, "No file matches"),
        (tmp_path / "latest.json", {}, "Did you mean `latest.jsonl`"),
        (tmp_path / "latest.jsonl", {"split": "test"}, "has no splits"),
        (tmp_path / "latest.jsonl", {"sample_by": "line"}, "for .txt"),
    ]:
        with pytest.raises(InputError, match=words):
            load_dataset(path, **options)


def folder_of(path, names):
    for name in names.split():
        save(path, name if "." in name else f"{name}.jsonl", lines([{"text": name}]))
    return path


@pytest.mark.parametrize(
    ("train", "test", "others"),
    [
        ("training_data", "training_data_test", ""),
        ("data", "testset", ""),
        ("trainSet", "TestData", "val2017"),
        ("chat", "held-out", ""),
        ("chat contest", "chat_test", ""),
        ("dev_tools_train", "dev_tools_test", ""),
        ("test_writing_train", "test_writing_test", "stats.json"),
        ("train_sft-00000-of-00001-3ab", "test_sft-00000-of-00001-c4d", ""),
        ("train/dev_tools train/web", "test/dev_tools", ""),
        ("train", "test", "all eval"),
    ],
)
def test_a_folders_files_go_to_their_split(train, test, others, tmp_path):
    folder_of(tmp_path, f"{train} {test} {others}")
    assert [row["text"] for row in examples(tmp_path, "text")] == train.split()
    assert [row["text"] for row in examples(tmp_path, "text", split="test")] == test.split()


@pytest.mark.parametrize(
    ("clear", "unclear"),
    [
        ("chat_train", "dev_tools_train"),
        ("chat", "training_data_test"),
        ("chat", "dev_tools"),
        ("chat", "web_dev"),
        ("chat", "testcases"),
        ("train_tickets", "chat"),
        ("train/a", "train/test"),
    ],
)
def test_a_file_whose_split_is_unclear_is_asked_about(clear, unclear, tmp_path):
    with pytest.raises(InputError, match=f"whether to train on {unclear.split('/')[-1]}.jsonl.*--dataset_name"):
        load_dataset(folder_of(tmp_path, f"{clear} {unclear}"))


def test_a_split_of_the_users_own_and_a_folder_named_as_the_split(tmp_path):
    folder_of(tmp_path, "train_sft test_sft train_prefs test/part-1")
    assert examples(tmp_path, "text", split="sft") == [{"text": "train_sft"}]
    assert examples(tmp_path / "test", "text", split="test") == [{"text": "test/part-1"}]


def test_arrow_folders_and_objects_in_memory(tmp_path):
    dataset = Dataset.from_list(ROWS)
    dataset.save_to_disk(tmp_path / "one")
    DatasetDict(train=dataset.select([0]), test=dataset).save_to_disk(tmp_path / "two")
    in_memory = (dataset, dataset.with_format("numpy"), dataset.to_iterable_dataset(), pd.DataFrame(ROWS), ROWS)
    for data in (tmp_path / "one", *(tmp_path / "one").glob("*.arrow"), *in_memory):
        assert examples(data, "sft") == ROWS
    assert examples(tmp_path / "two", "sft", split="test") == ROWS


@pytest.mark.parametrize("streaming", [False, True])
def test_a_data_set_repository_with_configurations(streaming, tmp_path, monkeypatch):
    """Goes through `datasets.load_dataset`, as a name on the Hub does."""
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "hf")
    save(tmp_path, "repo/rows.jsonl", lines())
    save(
        tmp_path,
        "repo/README.md",
        "---\nconfigs:\n- config_name: de\n  data_files:\n  - {split: dev, path: rows.jsonl}\n---\n",
    )
    options = {"config": "de", "streaming": streaming}
    assert examples(tmp_path / "repo", "sft", split="dev", **options) == ROWS
    with pytest.raises(InputError, match="dev"):
        load_dataset(tmp_path / "repo", split="train", **options)


@pytest.mark.parametrize("seed", range(30))
def test_an_array_reads_the_same_through_any_window(seed, tmp_path, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(json_rows, "BLOCK", rng.randint(2, 40))
    values = [rng.choice([1.5e-7, -12, True, None, 'a"\\\n🐱]' * 9, {"a": [1, {"b": "}"}]}, []]) for _ in range(20)]
    path = save(tmp_path, "a.json", json.dumps(values, indent=rng.choice([None, 1])))
    assert [row for _, _, row in load_dataset(path).rows()] == values
