"""Files as people save them."""

import csv
import datetime
import gzip
import io
import json
import random

import openpyxl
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


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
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


def test_quotes_in_an_unquoted_tsv_are_text(tmp_path):
    path = save(tmp_path, "a.tsv", 'prompt\tcompletion\n"Hi" she said\t5" nails\n')
    assert examples(path, "sft") == [{"prompt": '"Hi" she said', "completion": '5" nails'}]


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
        ("a.csv", "prompt,completion\nПривет,мир\n".encode("cp1251"), "Save it as UTF-8"),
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


def test_a_workbook_gives_what_its_sheet_shows(tmp_path, caplog):
    cells = [(7, "000"), (1.5, "0.00"), (0.25, "0%"), (1234.5, "#,##0.0"), (42, "General"), (0.1 + 0.2, "General")]
    data = [["Quiz"], [], ["Prompt", "Answer"], *(["q", value] for value, _ in cells)]
    path = workbook(tmp_path / "a.xlsx", notes=[["Read me"]], data=data, more=[["prompt", "answer"], ["r", "s"]])
    book = openpyxl.load_workbook(path)
    for number, (_, number_format) in enumerate(cells, 4):
        book["data"].cell(number, 2).number_format = number_format
    book.save(path)
    assert [row["answer"] for row in examples(path, "prompt")] == ["007", "1.50", "25%", "1,234.5", "42", "0.3"]
    assert "only `data` is read" in caplog.text and "skipped 1 row above the header" in caplog.text
    assert examples(path, "prompt", split="more") == [{"prompt": "r", "answer": "s"}]


@pytest.mark.parametrize("task", ["sft", "prompt"])
@pytest.mark.parametrize("cell", [datetime.datetime(2024, 1, 2), "#N/A"])
def test_a_date_or_an_error_in_a_workbook_is_not_passed_off_as_text(cell, task, tmp_path):
    with pytest.raises(RowError, match="row 1.*make it text"):
        read(workbook(tmp_path / "a.xlsx", data=[["prompt", "answer"], ["a half", cell]]), task)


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
    assert "not read for training: latest.jsonl." in caplog.text
    assert names(tmp_path, split="test") == ["my_test.jsonl"]
    assert read(tmp_path, "text")[1].where.endswith("part-10.jsonl, row 1")
    for path, options, words in [
        (tmp_path / "train", {"split": "test"}, "only for: train"),
        (tmp_path / "*.csv", {}, "No file matches"),
        (tmp_path / "latest.json", {}, "Did you mean `latest.jsonl`"),
        (tmp_path / "latest.jsonl", {"split": "test"}, "has no splits"),
        (tmp_path / "latest.jsonl", {"sample_by": "line"}, "for .txt"),
    ]:
        with pytest.raises(InputError, match=words):
            load_dataset(path, **options)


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
