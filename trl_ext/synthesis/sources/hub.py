"""Rows of existing data sets, rewritten for the task."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from statistics import fmean
from typing import Any

from httpx2 import HTTPError
from huggingface_hub import DatasetCard, HfApi, hf_hub_download
from huggingface_hub.errors import (
    DisabledRepoError,
    HFValidationError,
    RemoteEntryNotFoundError,
    RepositoryNotFoundError,
)
from yaml import YAMLError

from trl_ext.data.sources import Source, load_dataset
from trl_ext.errors import InputError, printable
from trl_ext.synthesis.config import SynthConfig
from trl_ext.synthesis.drafting import BLANK, draft, read_examples, shown, some_of
from trl_ext.synthesis.job import Job
from trl_ext.synthesis.progress import Notes
from trl_ext.synthesis.sample import Drop, Sample

CRITERIA = ("relevance", "correctness", "helpfulness", "clarity", "difficulty")
PROBED_ROWS, PROBED_LENGTH = 3, 500
REQUEST = "Rewrite that question and its answer in the form that the task needs. Keep their facts."


@dataclass(frozen=True)
class _Candidate:
    origin: Sample
    source: Source
    columns: dict[str, str]


class Hub:
    def __init__(self, config: SynthConfig, notes: Notes) -> None:
        self._config, self._notes, self._examples = config, notes, read_examples(config)
        self._names = list(dict.fromkeys([*config.hub_datasets, *_search(config)]))
        self.other_calls = 2 * len(self._names)

    def samples(self, job: Job) -> Iterator[Sample]:
        candidates = []
        for name in self._names:
            try:
                candidates.append(self._consider(job, name))
            except (InputError, Drop) as error:
                self._notes.add(f"Left out {name}: {str(error).rstrip('.')}.")
        if not candidates:
            raise InputError("\n".join(["No data set suits the task.", *self._notes[:10]]))
        candidates.sort(key=lambda candidate: -(candidate.origin.fit or 0))

        def rewrite(original: Sample) -> Sample:
            if not (original.question and original.answer):
                raise Drop("the data set's row has no question or no answer")
            examples = some_of(self._examples, original.question)
            return draft(job, f"{shown(original)}\n\n{REQUEST}", original, examples)

        return job.map(0, rewrite, islice(chain.from_iterable(map(_originals, candidates)), self._config.rows))

    def _consider(self, job: Job, name: str) -> _Candidate:
        path, _, part = (name, "", "") if Path(name).expanduser().exists() else name.partition(":")
        licence = _licence(path)
        if self._config.licences and not set(licence.lower().split(", ")) <= set(map(str.lower, self._config.licences)):
            raise Drop(f"its licence is {licence}")
        source = _open(path, part or None)
        first = [row for *_, row in islice(source.rows(), PROBED_ROWS) if isinstance(row, Mapping)]
        names = tuple(map(str, first[0])) if first else ()
        if len(names) < 2:
            raise Drop("it has no rows with two columns")
        rows = "\n".join(
            json.dumps({column: _text(row.get(column))[:PROBED_LENGTH] for column in names}) for row in first
        )
        about = f"The task: {self._config.task}\n\nRows of a data set:\n{rows}\n\n"
        fields = {"question_column": names, "answer_column": names}
        columns = job.write(f"{about}Which column holds the question, and which its answer?", fields)
        ratings = job.write(f"{about}Rate the data set for the task, from 0 to 10.", dict.fromkeys(CRITERIA, int))
        if len(set(columns.values())) < 2 or not all(0 <= rating <= 10 for rating in ratings.values()):
            raise Drop("the teacher could not map or rate it")
        fit = min(ratings["relevance"], fmean(ratings.values()))
        if fit < self._config.min_fit:
            raise Drop(f"its fit is {fit:g}, which is under `min_fit`")
        return _Candidate(replace(BLANK, dataset=name, licence=licence, fit=fit), source, columns)


def _search(config: SynthConfig) -> Iterator[str]:
    for keyword in config.hub_search:
        try:
            found = list(HfApi().list_datasets(search=keyword, gated=False, sort="downloads", limit=config.hub_limit))
        except Exception as error:  # the client's errors have no common base
            raise OSError(f"Cannot search the Hub: {error}. Name data sets in `hub_datasets` instead.") from error
        yield from (dataset.id for dataset in found)


def _licence(name: str) -> str:
    """A data set's licence, or "unknown" if it names none. If the Hub does not answer, the run ends instead."""
    local = Path(name).expanduser()
    if local.exists() and not (local / "README.md").is_file():
        return "unknown"
    try:
        card = local / "README.md" if local.exists() else hf_hub_download(name, "README.md", repo_type="dataset")
    except RemoteEntryNotFoundError:
        return "unknown"
    except (RepositoryNotFoundError, DisabledRepoError, HFValidationError):
        raise Drop("it is no file or folder, and no data set that the Hub opens to you") from None
    except (OSError, HTTPError) as error:
        cause = printable(str(error.__cause__ or error).strip())
        raise OSError(f"Cannot read the licence of {name} from the Hub: {cause} Run this again later.") from error
    try:
        found = DatasetCard.load(card).data.license
    except (ValueError, YAMLError) as error:
        raise Drop(f"its licence cannot be read from its README.md: {printable(str(error))}") from None
    return ", ".join(found) if isinstance(found, list) else found or "unknown"


def _open(name: str, part: str | None) -> Source:
    try:
        return load_dataset(name, config=part, streaming=True)
    except InputError as error:
        if part or "Config name is missing" not in str(error):
            raise
    from datasets import get_dataset_config_names

    return _open(name, get_dataset_config_names(name)[0])


def _originals(candidate: _Candidate) -> Iterator[Sample]:
    for _, number, row in candidate.source.rows():
        question, answer = (
            _text(row.get(column) if isinstance(row, Mapping) else None) for column in candidate.columns.values()
        )
        original = {"row": number, "question": question, "answer": answer}
        yield replace(candidate.origin, question=question, answer=answer, extra={"original": original})


def _text(value: Any) -> str:
    if value is None or isinstance(value, str):
        return (value or "").strip()
    return json.dumps(value, ensure_ascii=False, default=lambda item: type(item).__name__)
