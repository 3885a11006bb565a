"""Write any data in TRL's own layout."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from operator import itemgetter
from pathlib import Path
from typing import IO, Any

from trl_ext.atomic_files import replacing
from trl_ext.data.examples import CheckedRow, Reader, are_scored_answers, fields_of
from trl_ext.data.layouts import Row, number_of
from trl_ext.data.lists import as_written, list_fields
from trl_ext.data.media_rows import for_a_file
from trl_ext.data.problems import BadRows, RowError, UnusableRow
from trl_ext.data.sources import Source
from trl_ext.errors import InputError

SIDES = ("chosen", "rejected")
SCORE = itemgetter(0)  # of a scored answer


def convert(source: Source, task: str, output: Path, skip_bad_rows: bool = False, keeps_lists: bool = False) -> int:
    """Write a source as JSONL, and return the number of rows. Any bad row is an error unless `skip_bad_rows`."""
    bad_rows = BadRows(skip_bad_rows)
    with new_file(output) as file:
        written = write_rows(file, examples_for(task, source, bad_rows, keeps_lists))
        bad_rows.stop_if_any(source.name, written)
    return written


def examples_for(task: str, source: Source, bad_rows: BadRows, keeps_lists: bool = False) -> Iterator[Row]:
    rows = checked_rows(task, source, bad_rows, keeps_lists)
    return (as_written(row.values) | row.columns for row in rows)


def checked_rows(task: str, source: Source, bad_rows: BadRows, keeps_lists: bool = False) -> Iterator[CheckedRow]:
    """Like `Reader.read`, but also splits pairs into unpaired rows, and joins scored answers into pairs or lists."""
    fields = fields_of(source)
    if task == "unpaired" and "label" not in fields and fields & {"chosen", "completions"}:
        return _unpaired(Reader("preference").read(source, bad_rows))
    if task == "preference" and are_scored_answers(fields):
        return _paired(Reader("scored").read(source, bad_rows), bad_rows, keeps_lists)
    return Reader(task, keeps_lists=keeps_lists).read(source, bad_rows)


def one_side(pair: Row, side: str) -> Row:
    """A pair with its `chosen` or its `rejected` side as the completion, and without the other."""
    ending = "" if "chosen" in pair else "_ids"
    shared = {name: value for name, value in pair.items() if name.removesuffix(ending) not in SIDES}
    return shared | {f"completion{ending}": pair[side + ending]}


@contextmanager
def new_file(path: Path) -> Iterator[IO[str]]:
    """Open a text file that appears at `path` only if the block succeeds. A failure leaves any earlier file."""
    with replacing(path) as partial:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            # Half of a surrogate pair is not valid UTF-8, so it is written as the JSON escape that it came from.
            file = partial.open("w", encoding="utf-8", errors="backslashreplace", newline="\n")
        except OSError as error:
            raise InputError(f"Cannot write {path}: {error.strerror}.") from error
        with file:
            yield file


def write_rows(file: IO[str], rows: Iterable[Row]) -> int:
    encode, written = json.JSONEncoder(ensure_ascii=False, default=str).encode, 0
    for row in rows:
        file.write(encode(for_a_file(row)) + "\n")
        written += 1
    return written


def _unpaired(pairs: Iterator[CheckedRow]) -> Iterator[CheckedRow]:
    for pair in pairs:
        for side in SIDES:
            yield pair._replace(values=one_side(pair.values, side) | {"label": side == "chosen"})


def _paired(rows: Iterator[CheckedRow], bad_rows: BadRows, keeps_lists: bool) -> Iterator[CheckedRow]:
    """Turn rows with one scored answer each into pairs: each prompt's best answer against its worst."""
    groups: dict[str, tuple[CheckedRow, list[tuple[float, Any]]]] = {}
    for row in rows:
        try:
            answer = number_of(row.columns.get("score"), "score"), row.values["completion"]
        except RowError as error:
            bad_rows.add(row.where, error)
            continue
        key = repr([value for name, value in row.values.items() if name != "completion"])
        _, answers = groups.setdefault(key, (row, []))
        answers.append(answer)
        if not keeps_lists:
            answers[:] = max(answers, key=SCORE), min(answers, key=SCORE)
    for first, answers in groups.values():
        scores, ranked = zip(*sorted(answers, key=SCORE, reverse=True), strict=True)
        if scores[0] == scores[-1] or ranked[0] == ranked[-1]:
            bad_rows.add(first.where, UnusableRow("its prompt has no other answer with another `score`"))
            continue
        shared = {name: value for name, value in first.values.items() if name != "completion"}
        if keeps_lists:
            yield first._replace(values=shared | list_fields(list(ranked), scores), columns={})
        else:
            yield first._replace(
                values=shared | {"chosen": ranked[0], "rejected": ranked[-1]},
                columns={"score_chosen": scores[0], "score_rejected": scores[-1]},
            )
