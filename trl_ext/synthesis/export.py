"""Write the samples in the layouts that the trainers read."""

import csv
import json
import math
import re
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import product
from pathlib import Path
from typing import Any

import xxhash

from trl_ext.data.convert import new_file, write_rows
from trl_ext.data.messages import say
from trl_ext.runs.files import read_lines
from trl_ext.sequences import batched
from trl_ext.synthesis.answers import final_answer, prompt_of
from trl_ext.synthesis.config import SynthConfig
from trl_ext.synthesis.sample import Sample

Row = dict[str, Any]

ROWS, DROPPED = "rows.jsonl", "dropped.jsonl"
SPLITS = ("train", "test")
CARRIED = ("file", "page", "passage", "image", "dataset", "licence", "difficulty")
FORMULA = re.compile(r"(?!-?\d+(?:\.\d+)?\Z)\s*[=+\-@\t\r]")


def _sft(sample: Sample, _: SynthConfig) -> Row | None:
    return {"completion": [say("assistant", sample.answer)]}


def _prompt(sample: Sample, config: SynthConfig) -> Row | None:
    return {"answer": final_answer(sample.answer, config) or sample.answer}


def _pair(sample: Sample, _: SynthConfig) -> Row | None:
    if not (sample.right and sample.wrong):
        return None
    return {"chosen": [say("assistant", sample.right)], "rejected": [say("assistant", sample.wrong)]}


LAYOUTS = {"sft": _sft, "prompts": _prompt, "preference": _pair}


def export(folder: Path, config: SynthConfig) -> tuple[dict[str, int], dict[str, int]]:
    """Write each layout's files from `rows.jsonl`. Returns the number of rows by file, and by level of difficulty."""
    present: set[str] = set()
    levels: Counter[str] = Counter()
    lots = array("L")
    for row in read_lines(folder / ROWS):
        present.update(row)
        lots.append(_lot(Sample(**row), config))
        levels.update(filter(None, [row.get("difficulty")]))
    test_below = _test_below(sorted(lots), config.test_share)

    def rows(layout: str, split: str) -> Iterator[Row]:
        for sample in (Sample(**row) for row in read_lines(folder / ROWS)):
            is_test = _lot(sample, config) < test_below
            if is_test == (split == "test") and (answers := LAYOUTS[layout](sample, config)):
                carried = {name: getattr(sample, name) for name in CARRIED if name in present}
                if sample.image:
                    carried["image"] = f"../{sample.image}"
                yield {"prompt": [say("user", prompt_of(sample, config))]} | answers | carried

    files = {}
    for layout, split in product(LAYOUTS, SPLITS):
        if first := next(rows(layout, split), None):
            name = f"{layout}/{split}.{config.format}"
            files[name] = WRITERS[config.format](folder / name, first, rows(layout, split))
    return files, dict(levels)


def _lot(sample: Sample, config: SynthConfig) -> int:
    """What decides a row's split. Rows that share an image or a passage, or grew from one question, stay together."""
    first = sample.extra.get("first_question") or sample.extra.get("untranslated") or sample.question
    return xxhash.xxh32_intdigest(ascii(sample.image or (config.with_passage and sample.passage) or first).encode())


def _test_below(lots: list[int], share: float) -> float:
    """The lot below which a row is a test row, given all lots in order.

    A fixed limit keeps rows on their side as a run grows. It is raised where chance has left too few below it, unless
    that would leave none to train on.
    """
    wanted = lots[: math.ceil(round(share * len(lots), 6))]
    return max(share * 2**32, wanted[-1] + 1 if wanted and wanted[-1] < lots[-1] else 0)


def _write_jsonl(path: Path, _: Row, rows: Iterable[Row]) -> int:
    with new_file(path) as file:
        return write_rows(file, rows)


def _write_csv(path: Path, first: Row, rows: Iterable[Row]) -> int:
    count = 0
    with new_file(path) as file:
        file.write("\ufeff")  # without a byte order mark, Excel does not read it as UTF-8
        writer = csv.writer(file)
        writer.writerow(first)
        for row in rows:
            writer.writerow(_cell(name, value) for name, value in row.items())
            count += 1
    return count


def _cell(name: str, value: Any) -> Any:
    """A CSV cell that no spreadsheet takes for a formula.

    The usual guard is a leading apostrophe. An answer is put in tags instead, since a reward strips those and would
    keep the apostrophe.
    """
    if isinstance(value, list):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, str) and FORMULA.match(value):
        return f"<answer>{value}</answer>" if name == "answer" else f"'{value}"
    return value


def _write_parquet(path: Path, first: Row, rows: Iterable[Row]) -> int:
    import pyarrow as pa
    import pyarrow.parquet as pq

    stand_ins = {name: 0 if name == "page" else "" for name, value in first.items() if value is None}
    schema, count = pa.Table.from_pylist([first | stand_ins]).schema, 0
    with new_file(path) as file, pq.ParquetWriter(file.buffer, schema) as writer:  # type: ignore[attr-defined]
        for batch in batched(rows, 2048):
            writer.write_table(pa.Table.from_pylist(batch, schema))
            count += len(batch)
    return count


WRITERS: dict[str, Callable[[Path, Row, Iterable[Row]], int]] = {
    "jsonl": _write_jsonl,
    "csv": _write_csv,
    "parquet": _write_parquet,
}
