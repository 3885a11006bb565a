"""Rows that keep all their scored answers.

Such a row is the pair of its best and its worst answer, and also has `completions`: all answers, the best first.
Its `numbers` are a score for each answer, and then what the loss reads for each of its pairs.
"""

from collections.abc import Callable, Sequence
from itertools import combinations

from trl_ext.data.layouts import Row
from trl_ext.data.messages import media_of
from trl_ext.data.problems import RowError
from trl_ext.data.unused import is_filled
from trl_ext.errors import warn_once
from trl_ext.sequences import Example

Numbers = tuple[float, ...]

OF_A_PAIR = (1.0, 0.0)  # the scores of a row that has only `chosen` and `rejected`


def pairs_among(scores: Sequence[float]) -> list[tuple[int, int]]:
    """The places of each better and worse answer, given scores that descend. A tie makes no pair."""
    return [(better, worse) for better, worse in combinations(range(len(scores)), 2) if scores[better] > scores[worse]]


def read_list(row: Row, read_pair: Callable[[Row], Row], read_numbers: Callable[[Row], Numbers] | None) -> Row:
    """Check a row's answers, each as one side of a pair."""
    values = read_pair(row)
    if not is_filled(row.get("completions")):
        warn_once("`ranked_lists` is set, and some rows are pairs. Each counts as a list with the scores 1 and 0.")
        return values | {"numbers": OF_A_PAIR + (read_numbers(row) if read_numbers else ())}
    del row["score_chosen"], row["score_rejected"]  # each pair has its own
    ranked = sorted(zip(row.pop("scores"), row["completions"], strict=True), key=lambda entry: -entry[0])
    scores = tuple(score for score, _ in ranked)
    prompt, answers = _with_one_prompt([_as_chosen(answer, row, read_pair) for _, answer in ranked])
    numbers = scores
    if read_numbers:
        for better, worse in pairs_among(scores):
            own = {"chosen_score": scores[better], "rejected_score": scores[worse]}  # these names are read first
            numbers += read_numbers(row | own)
    return {"prompt": prompt, **list_fields(answers, numbers)}


def list_fields(answers: list[object], numbers: Numbers) -> Row:
    return {"chosen": answers[0], "rejected": answers[-1], "completions": answers, "numbers": numbers}


def as_written(values: Row) -> Row:
    """A checked row in the layout that files have."""
    row = {name: value for name, value in values.items() if name != "numbers"}
    if "completions" in row:
        del row["chosen"], row["rejected"]
        row["scores"] = list(values["numbers"][: len(row["completions"])])
    return row


def each_answer(row: Row) -> list[Row]:
    """For each of a list's answers, a row that has it as `chosen`, and has no other."""
    shared = {name: value for name, value in row.items() if name not in ("completions", "rejected")}
    return [shared | {"chosen": answer} for answer in row["completions"]]


def scores_of(example: Example) -> Numbers:
    return example.numbers[: len(example.sequences)]


def pairs_of(example: Example) -> list[Example]:
    """The examples that a list's pairs would give as rows of their own."""
    pairs, numbers = pairs_among(scores_of(example)), example.numbers[len(example.sequences) :]
    each = len(numbers) // len(pairs)
    return [
        Example(
            (example.sequences[better], example.sequences[worse]),
            example.row,
            numbers[place * each : (place + 1) * each],
            example.source,
        )
        for place, (better, worse) in enumerate(pairs)
    ]


def _as_chosen(answer: object, row: Row, read_pair: Callable[[Row], Row]) -> Row:
    other = row["rejected"] if answer == row["chosen"] else row["chosen"]
    try:
        pair = read_pair(row | {"chosen": answer, "rejected": other})
    except RowError as error:
        place = row["completions"].index(answer) + 1
        raise type(error)(f"with answer {place} of `completions` as `chosen`, {error}") from None
    if media_of(pair["chosen"]):
        raise RowError("an answer holds an image or a clip; move it to `prompt`")
    return pair


def _with_one_prompt(pairs: list[Row]) -> tuple[object, list[object]]:
    """Without a `prompt` column, each pair's prompt is its own common start. That of the list is the shortest."""
    prompt = min((pair["prompt"] for pair in pairs), key=len)
    if isinstance(prompt, list) and any(pair["prompt"] != prompt for pair in pairs):
        raise RowError("its `completions` do not all follow the same turns; give those as `prompt`")
    return prompt, [pair["prompt"][len(prompt) :] + pair["chosen"] for pair in pairs]
