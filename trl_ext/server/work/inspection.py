"""What `trl-ext data check` and `data show` say of a file, with the rows that they name."""

import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from typing import Any

from trl_ext.cli.data import Tokenising
from trl_ext.cli.data_text import titles_of, token_runs
from trl_ext.data.audit import audit
from trl_ext.data.convert import checked_rows
from trl_ext.data.examples import are_scored_answers, fields_of, is_conversational, locate
from trl_ext.data.files.tables import BrokenRow
from trl_ext.data.problems import BadRows
from trl_ext.data.sources import Source, load_dataset
from trl_ext.errors import logger, warn_once
from trl_ext.runs.files import to_json
from trl_ext.server.work.policy import Policy

SHOWN_ROWS, MOST_BAD_ROWS, LONGEST_CELL = 3, 200, 300


def preview(data: str, **options: Any) -> dict[str, Any]:
    Policy({}).check({"dataset_name": data}, {})
    rows = [raw for _, _, raw in islice(load_dataset(data, **options).rows(), 20) if isinstance(raw, Mapping)]
    columns = dict.fromkeys(str(name) for row in rows for name in row)
    return {"columns": list(columns), "rows": list(map(_cells, rows[:SHOWN_ROWS]))}


def check(data: str, **options: Any) -> dict[str, Any]:
    Policy({}).check({"dataset_name": data, "model": options["model"]}, {})
    reading = Tokenising(**options)
    with _warnings() as warnings:
        (source, task), encoder = reading.open(data), reading.encoder()
        report = audit(source, task, encoder, keeps_lists=reading.keeps_lists)
    rows = list(islice(checked_rows(task, source, BadRows(), reading.keeps_lists), SHOWN_ROWS))
    tokens = [
        {"row": row.number, "title": title, "parts": list(token_runs(sequence, encoder.tokenizer))}
        for row, encoded in (encoder.encode_each(rows, BadRows()) if encoder else ())
        for title, sequence in zip(titles_of(row, encoded), encoded.sequences, strict=True)
    ]
    report |= {"bad_row_count": len(report["bad_rows"]), "bad_rows": report["bad_rows"][:MOST_BAD_ROWS]}
    return report | {
        "first_rows": [row.values for row in rows],
        "tokens": tokens,
        "warnings": warnings,
        "lacks_template": any("prompt" in row.values and not is_conversational(row.values) for row in rows),
        "is_scored": task == "preference" and are_scored_answers(fields_of(source)),
        "quoted": _quoted(source, report),
    }


def _quoted(source: Source, report: dict[str, Any]) -> dict[str, Any]:
    """The rows that the report names, as they are written. A table's also have their place in the sheet."""
    alike = [text for name in ("duplicates", "contradictions") for text in report.get(name, {}).get("examples", ())]
    text = "\n".join([*report["bad_rows"], *alike, *report.get("first_noted", {}).values()])
    numbers = set(map(int, re.findall(r", row (\d+)", text)))
    quoted = {}
    for file, number, raw in source.rows() if numbers else ():
        if number in numbers and re.search(rf"{re.escape(where := locate(file, number))}\b", text):
            quoted[where] = {"place": getattr(raw, "place", None), "cells": _cells(raw)}
    return quoted


def _cells(raw: Any) -> dict[str, str]:
    if isinstance(raw, BrokenRow):
        raw = {f"cell {number}": cell for number, cell in enumerate(raw.cells, 1)}
    if not isinstance(raw, Mapping):
        return {}
    texts = {str(name): value if isinstance(value, str) else to_json(value) for name, value in raw.items()}
    return {name: text[:LONGEST_CELL] + "…" * (len(text) > LONGEST_CELL) for name, text in texts.items()}


class _Collector(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.found: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        if record.getMessage() not in self.found:
            self.found.append(record.getMessage())


@contextmanager
def _warnings() -> Iterator[list[str]]:
    """Collect what the readers warn of, such as the encoding that they guessed, instead of printing it."""
    collector, handlers, level = _Collector(), logger.handlers, logger.level
    warn_once.cache_clear()
    logger.handlers = [collector]
    logger.setLevel(logging.WARNING)
    try:
        yield collector.found
    finally:
        logger.handlers = handlers
        logger.setLevel(level)
