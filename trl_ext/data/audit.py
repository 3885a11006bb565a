"""Everything worth knowing about a data set before training on it, in one pass and a few bytes a row."""

from array import array
from bisect import bisect_right, insort
from collections import Counter
from dataclasses import dataclass, field
from itertools import pairwise, repeat
from os.path import commonprefix
from typing import TYPE_CHECKING, Any

import numpy as np
from tqdm.auto import tqdm

from trl_ext.data import unused
from trl_ext.data.convert import SIDES, checked_rows
from trl_ext.data.examples import CheckedRow, guess_task, locate
from trl_ext.data.lists import pairs_among
from trl_ext.data.problems import BadRows, RowError
from trl_ext.data.prompt_keys import Episode, episode_of, prompt_key, prompt_keys
from trl_ext.data.sources import Source
from trl_ext.data.summary import DataSummary
from trl_ext.data.tokenised import is_pair
from trl_ext.sequences import common_prefix_length

if TYPE_CHECKING:
    from trl_ext.data.encoding import EncodedRow, Encoder

EXAMPLES_NAMED = 5
ANSWERS = ("completion", "chosen", "rejected")


@dataclass
class _EveryBadRow(BadRows):
    named: list[str] = field(default_factory=list)

    def add(self, where: str, error: RowError) -> None:
        super().add(where, error)
        self.named.append(f"{where}: {error}")


def audit(
    source: Source,
    task: str,
    encoder: "Encoder | None" = None,
    evaluation: Source | None = None,
    keeps_lists: bool = False,
) -> dict[str, Any]:
    """Lengths are in tokens with an `encoder`, and in characters without."""
    bad_rows, tally = _EveryBadRow(), _Tally(wants_prompts=evaluation is not None)
    rows = tqdm(checked_rows(task, source, bad_rows, keeps_lists), "Checking", unit=" rows", delay=2)
    for row, encoded in encoder.encode_each(rows, bad_rows, in_full=True) if encoder else zip(rows, repeat(None)):
        tally.add(row, encoded)
    if not tally.row_numbers and not bad_rows.count:
        bad_rows.stop_if_too_many(source.name, 0)
    report: dict[str, Any] = {
        "source": source.name,
        "task": task,
        "good_rows": len(tally.row_numbers),
        "bad_rows": bad_rows.named,
        "faults": bad_rows.lines(),
        "unit": "tokens" if encoder else "characters",
    }
    if tally.row_numbers:
        report |= tally.report()
    if encoder:
        report |= {name: getattr(tally.summary, name) for name in ("rows_cut", "tokens_cut", "scored_tokens", "notes")}
        report["first_noted"] = tally.summary.first_noted
    if evaluation:
        report["also_in_evaluation"] = tally.overlap(_prompts_of(evaluation))
    return report


def _prompts_of(source: Source) -> np.ndarray:
    bad_rows = BadRows(skip=True)
    keys = array("Q", (prompt_key(row.values) for row in checked_rows(guess_task(source), source, bad_rows)))
    bad_rows.stop_if_any(source.name, len(keys))
    return np.array(keys, dtype=np.uint64)


class _Tally:
    """Statistics over the good rows, which are added one at a time."""

    def __init__(self, wants_prompts: bool) -> None:
        self.wants_prompts = wants_prompts
        self.row_numbers = array("q")  # each good row's number in the source
        self.contents = array("q")  # a hash of each row
        self.opposites = array("q")  # a hash of each row with its sides swapped or its label flipped
        self.prompts = array("Q")  # pairs of a row's index and a key of its prompt
        self.files: list[tuple[int, str]] = []  # how many rows precede each file
        self._file_names: set[str] = set()
        self.lengths: Counter[int] = Counter()
        self.longer: Counter[bool] = Counter()  # among pairs of unequal length, whether the chosen side is the longer
        self.total = self.shared = 0
        self.summary = DataSummary()
        self.unused: Counter[str] = Counter()
        self.fields: set[str] = set()
        self.episodes = _Episodes()

    def add(self, row: CheckedRow, encoded: "EncodedRow | None") -> None:
        values = row.values
        self.row_numbers.append(row.number)
        if row.unused:
            self.unused.update(row.unused)
            self.fields.update(values)
        if row.file not in self._file_names:  # an episode may go back to an earlier file
            self._file_names.add(row.file)
            insort(self.files, (row.number - row.number_in_file, row.file))
        parts = {name: value if isinstance(value, str) else repr(value) for name, value in values.items()}
        if episode := episode_of(values):
            del parts["episode"]
            self.episodes.add(episode, encoded.sequences[0].tokens if encoded else _characters(values))
        self.contents.append(hash(tuple(parts.values())))
        if is_pair(values):
            chosen, rejected = (name for name in parts if name.startswith(SIDES))
            parts[chosen], parts[rejected] = parts[rejected], parts[chosen]
            self.opposites.append(hash(tuple(parts.values())))
        elif "label" in parts:
            self.opposites.append(hash(tuple((parts | {"label": repr(not values["label"])}).values())))
        if self.wants_prompts:
            for key in prompt_keys(values):
                self.prompts.extend((len(self.row_numbers) - 1, key))
        if encoded:
            self.summary.add(encoded)
            shared = _repeated([sequence.tokens for sequence in encoded.sequences])
            lengths, whole = list(map(len, encoded.sequences)), encoded.uncut_lengths
        else:
            start = _text(values.get("prompt") or values.get("messages") or values.get("text") or "")
            given = values.get("completions") or [values[name] for name in ANSWERS if name in values]
            answers = list(map(_text, given)) or [""]
            shared = sum(len(start) + len(commonprefix(neighbours)) for neighbours in pairwise(sorted(answers)))
            lengths = whole = [len(start) + len(answer) for answer in answers]
        self.lengths[max(whole)] += 1
        self.total += sum(lengths)
        self.shared += shared
        if is_pair(values):
            pairs = pairs_among(values["numbers"]) if "completions" in values else [(0, -1)]
            self.longer.update(whole[better] > whole[worse] for better, worse in pairs if whole[better] != whole[worse])

    def report(self) -> dict[str, Any]:
        lengths = sorted(self.lengths)
        ranks = np.cumsum([self.lengths[length] for length in lengths])
        shares = {"least": 0, "median": 0.5, "p95": 0.95, "most": 1}
        contents = np.array(self.contents)
        distinct, firsts = np.unique(contents, return_index=True)

        def matching(keys: np.ndarray) -> dict[str, Any]:
            """Given one key for each row, the rows whose key equals the content hash of an earlier row."""
            indices = np.searchsorted(distinct, keys).clip(max=len(distinct) - 1)
            rows = np.flatnonzero((distinct[indices] == keys) & (firsts[indices] < np.arange(len(keys))))
            named = [f"{self._where(row)} and {self._where(firsts[indices[row]])}" for row in rows[:EXAMPLES_NAMED]]
            return {"count": len(rows), "examples": named}

        self.episodes.close()
        report = {
            "lengths": {name: lengths[np.searchsorted(ranks, share * ranks[-1])] for name, share in shares.items()},
            "duplicates": matching(contents),
            "saved_by_sharing": (self.shared + self.episodes.shared) / max(self.total, 1),
        }
        if self.episodes.count:
            report["episodes"] = {name: getattr(self.episodes, name) for name in ("count", "calls", "most_calls")}
        if self.unused:
            report["unused_columns"] = {
                "rows": self.unused,
                "advice": unused.advice_for(list(self.unused), self.fields),
            }
        if self.opposites:
            report["contradictions"] = matching(np.array(self.opposites))
        if self.longer:
            report["longer_answer_wins"] = self.longer[True] / self.longer.total()
        return report

    def overlap(self, others: np.ndarray) -> dict[str, Any]:
        indices, keys = np.array(self.prompts, dtype=np.uint64).reshape(-1, 2).T
        rows = np.unique(indices[np.isin(keys, others)])
        return {"count": len(rows), "examples": [self._where(row) for row in rows[:EXAMPLES_NAMED]]}

    def _where(self, index: Any) -> str:
        number = self.row_numbers[index]
        before, file = self.files[bisect_right(self.files, number - 1, key=lambda entry: entry[0]) - 1]
        return locate(file, number - before)


class _Episodes:
    """Counts a log's episodes, and what their calls have in common. Those of one episode come side by side."""

    def __init__(self) -> None:
        self.count = self.calls = self.most_calls = self.shared = 0
        self._current: Episode | None = None
        self._sequences: list[np.ndarray] = []

    def add(self, episode: Episode, sequence: np.ndarray) -> None:
        if episode != self._current:
            self.close()
            self.count, self._current = self.count + 1, episode
        self._sequences.append(sequence)

    def close(self) -> None:
        calls, self._sequences = self._sequences, []
        self.calls, self.most_calls = self.calls + len(calls), max(self.most_calls, len(calls))
        self.shared += _repeated(calls)


def _repeated(sequences: list[np.ndarray]) -> int:
    """How many fewer tokens their tree has than they do."""
    return sum(common_prefix_length(*neighbours) for neighbours in pairwise(sorted(sequences, key=np.ndarray.tobytes)))


def _characters(call: dict[str, Any]) -> np.ndarray:
    text = _text(call["prompt"] + call.get("completion", []))
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)


def _text(turns: Any) -> str:
    return turns if isinstance(turns, str) else "".join(message["content"] for message in turns)
