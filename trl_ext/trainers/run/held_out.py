"""Know the rows that a model is trained on, and keep them out of its evaluation."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from trl_ext.data.candidates import CandidateReader
from trl_ext.data.convert import checked_rows
from trl_ext.data.examples import Reader, fields_of, guess_task, is_conversational
from trl_ext.data.holdout import prompt_key
from trl_ext.data.layouts import Row
from trl_ext.data.mixing import Mixture
from trl_ext.data.problems import BadRows, count_rows
from trl_ext.data.sources import Source, has_splits
from trl_ext.errors import InputError, logger
from trl_ext.runs.held_out_rows import HeldOutPart
from trl_ext.runs.trained_rows import TrainedRows

# A model may go from one trainer to the next without being saved.
_IN_MEMORY: WeakKeyDictionary[Any, TrainedRows] = WeakKeyDictionary()


def trained_before(model: Any) -> TrainedRows:
    """By earlier runs. `model` is what a trainer was given: a name, a folder or a loaded model."""
    is_name = isinstance(model, str | Path)
    name = model if is_name else getattr(model, "name_or_path", None)
    rows = TrainedRows.read(Path(name).expanduser()) if name else TrainedRows()
    if not is_name:
        rows.update(_IN_MEMORY.get(_without_adapter(model), TrainedRows()))
    return rows


def is_accounted_for(model: Any) -> bool:
    """Whether it comes straight from its files or from one of our trainers, and so has had no other training."""
    return isinstance(model, str | Path) or _without_adapter(model) in _IN_MEMORY


def remember(model: Any, rows: TrainedRows) -> None:
    _IN_MEMORY[_without_adapter(model)] = rows


def _without_adapter(model: Any) -> Any:
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def recording(source: Source, reader: Reader, trained: TrainedRows) -> Source:
    """The same rows, which are added to `trained` as they are read. That takes no pass of its own."""

    def keeps(values: Row) -> bool:
        if source.keeps and not source.keeps(values):
            return False
        trained.add(values)
        return True

    if (reader.formatting_func or reader.text_field != "text") and not source.is_stream:
        _add_as_written(source, reader, trained)
    return replace(source, keeps=keeps)


def _add_as_written(source: Source, reader: Reader, trained: TrainedRows) -> None:
    """This reader makes one text of each row, but `trl-ext eval` will know the row by its prompt."""
    numbers = {row.number for row in reader.read(source, BadRows())}
    with suppress(InputError):  # the rows have no layout but the user's own
        for row in checked_rows(guess_task(source), replace(source, keeps=None), BadRows()):
            if row.number in numbers:
                trained.add(row.values)


def unread_test_split(dataset: Any, reader: Reader) -> list[HeldOutPart]:
    """Where the training data would have a test split, if it is one folder or Hub data set."""
    if not (isinstance(dataset, Source) and dataset.opened and has_splits(dataset.opened["name"])):
        return []
    if reader.formatting_func:
        return [HeldOutPart(None)]
    return [HeldOutPart.test_split_of(_with_text_field(dataset, reader), _task_to_measure(dataset, reader))]


def _task_to_measure(source: Source, reader: Reader) -> str | None:
    """`None` leaves it to the rows' layout. Those of an online method may have answers too."""
    if type(reader) is Reader:
        return reader.task if reader.task in ("sft", "preference", "text") else None
    # RFT has kept the good ones among scored answers, which would otherwise be read as pairs.
    return "sft" if isinstance(reader, CandidateReader) and "completions" not in fields_of(source) else None


def _with_text_field(source: Source, reader: Reader) -> Source:
    is_named = reader.text_field != "text"
    return replace(source, columns=(*source.columns, ("text", reader.text_field))) if is_named else source


class EvaluationSet:
    """It is checked before each evaluation, since a stream's training rows only become known as they come."""

    def __init__(self, name: str, dataset: Source | Mixture, reader: Reader, trained: TrainedRows) -> None:
        self.name, self._dataset, self._trained = name, dataset, trained
        self._sources = dataset.sources if isinstance(dataset, Mixture) else {"": dataset}
        self._reader, self._are_chats = reader, dict.fromkeys(self._sources, False)
        self._keys: dict[str, list[int]] = {part: [] for part in self._sources}
        self._lines: dict[str, set[tuple[str, int]]] = {part: set() for part in self._sources}
        for part, source in self._sources.items():
            for row in reader.read(source, BadRows()):
                self._keys[part].append(prompt_key(row.values))
                self._lines[part].add((row.file, row.number_in_file))
                self._are_chats[part] = is_conversational(row.values)
        self.left_out = 0
        self.prepared: Any = None

    def places(self) -> list[HeldOutPart]:
        if self._reader.formatting_func:
            return [HeldOutPart(None)]
        places = []
        for part, source in self._sources.items():
            task = _task_to_measure(source, self._reader)
            # A system prompt in some rows makes chats of all, and the held-out rows may be among the others.
            source = replace(source, as_chat=source.as_chat or (self._are_chats[part] and task is not None))
            places.append(HeldOutPart.of(_with_text_field(source, self._reader), self._lines[part], task))
        return places

    def is_stale(self) -> bool:
        return self.prepared is None or self._count_trained() != self.left_out

    def without_trained(self) -> Source | Mixture:
        self.left_out, rows = self._count_trained(), sum(map(len, self._keys.values()))
        if not self.left_out:
            return self._dataset
        if self.left_out == rows:
            raise InputError(
                f"No row of {self.name} is held out: the prompts of all {rows:,} are in the training data of this run, "
                "or of one that made its model. Evaluate on other rows, or give each run the same `eval_split`. "
                'To measure training rows, name them so, as in `eval_dataset={"train": rows}`.'
            )
        logger.warning(f"Left {self.left_out:,} of {count_rows(rows)} out of {self.name}, as they are trained on.")
        parts = {
            part: self._filtered(source, self._keys[part])
            for part, source in self._sources.items()
            if self._trained.count(self._keys[part]) < max(1, len(self._keys[part]))
        }
        return replace(self._dataset, sources=parts) if isinstance(self._dataset, Mixture) else parts[""]

    def _count_trained(self) -> int:
        return sum(map(self._trained.count, self._keys.values()))

    def _filtered(self, source: Source, keys: list[int]) -> Source:
        seen = {key for key in keys if self._trained.count([key])}
        return replace(
            source, keeps=lambda values: prompt_key(values) not in seen and (not source.keeps or source.keeps(values))
        )
