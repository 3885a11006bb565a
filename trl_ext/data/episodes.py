"""Bring the calls of each episode in a log together. A call stays a row of its own until it is tokenised."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import xxhash

from trl_ext.data.columns import Columns, renamed
from trl_ext.data.dialects import read_messages
from trl_ext.data.logs import ID_NAMES, is_call, read_call
from trl_ext.data.messages import Message
from trl_ext.data.problems import RowError
from trl_ext.data.sources import RawRow, Source
from trl_ext.data.unused import is_filled

LONGEST_GAP = 1000  # in a stream, an episode has ended once so many rows have passed without a call of it
VERDICTS = {"scored": ("score", "reward"), "unpaired": ("label", "score", "reward")}  # what a task reads of an episode


class Line(NamedTuple):
    number: int  # counted from 1 over the whole source
    file: str
    number_in_file: int
    raw: Any
    episode: str | None = None  # if the row is a call


def lines_of(rows: Iterable[RawRow]) -> Iterator[Line]:
    return (Line(number, *row) for number, row in enumerate(rows, 1))


def by_episode(lines: Iterable[Line], source: Source, task: str) -> Iterator[Line]:
    """The lines of a log with each episode's calls side by side, and its score or label on every one of them."""
    for calls in _gathered(_named(lines, source.columns), _last_lines(source)):
        for field in VERDICTS.get(task, ()):
            calls = _with_verdict(calls, field, source.columns)
        yield from calls


def _last_lines(source: Source) -> set[int] | None:
    """Where episodes end. With this pass, only the episodes that are under way need to be held in memory."""
    if source.is_stream:
        return None
    return set({line.episode: line.number for line in _named(lines_of(source.rows()), source.columns)}.values())


def _gathered(lines: Iterable[Line], last_lines: set[int] | None) -> Iterator[list[Line]]:
    waiting: dict[str | None, list[Line]] = {}  # the episode with the oldest last call comes first
    for line in lines:
        calls = waiting.pop(line.episode, [])
        calls.append(line)
        if line.episode is None or line.number in (last_lines or ()):
            yield calls
        else:
            waiting[line.episode] = calls
        oldest = next(iter(waiting), None)
        if last_lines is None and oldest is not None and line.number - waiting[oldest][-1].number >= LONGEST_GAP:
            yield waiting.pop(oldest)
    yield from waiting.values()


def _named(lines: Iterable[Line], columns: Columns) -> Iterator[Line]:
    threads = _Threads()
    for line in lines:
        if not is_call(line.raw):
            yield line
        elif (given := _given_id(line.raw, columns)) is not None:
            yield line._replace(episode=given)
        else:
            yield line._replace(episode=threads.episode_of(line))


def _given_id(raw: Any, columns: Columns) -> str | None:
    ids = (_cell(raw, name, columns) for name in ID_NAMES)
    given = next(filter(is_filled, ids), None)
    if isinstance(given, float) and given.is_integer():  # a table with gaps in the column writes 12 as 12.0
        given = int(given)
    return None if given is None else str(given)


def _cell(raw: Any, field: str, columns: Columns) -> Any:
    with suppress(RowError):  # reading the row will name the fault
        return renamed(raw, tuple(pair for pair in columns if pair[0] == field)).get(field)
    return None


def _with_verdict(calls: list[Line], field: str, columns: Columns) -> list[Line]:
    """A guessed episode lends no score from call to call, as a wrong guess would then change what is learned."""
    calls_read = [call for call in calls if is_call(call.raw) and _given_id(call.raw, columns) is not None]
    given = [value for call in calls_read if is_filled(value := _cell(call.raw, field, columns))]
    if not given:
        return calls
    if (other := next((value for value in given if value != given[0]), None)) is not None:
        error = RowError(
            f"its episode has the `{field}` {given[0]!r:.20} and also {other!r:.20}; give an episode one, "
            "or leave out the ids to judge each call by itself"
        )
        return [call._replace(raw=error) for call in calls]
    holder = next(call.raw for call in calls_read if is_filled(_cell(call.raw, field, columns)))
    column = next(name for name in holder if is_filled(_cell({name: holder[name]}, field, columns)))
    return [call._replace(raw={**call.raw, column: given[0]}) for call in calls]


class _Threads:
    """Finds the episodes of calls without an id. A call belongs with one whose request and response it repeats."""

    def __init__(self) -> None:
        self._episodes: dict[int, list[str]] = {}  # for each conversation so far, the episodes that have had it

    def episode_of(self, line: Line) -> str:
        episode = f"from row {line.number}"
        with suppress(RowError):  # reading the row will name the fault
            call = read_call(line.raw)
            *starts, whole = _starts(read_messages(call["prompt"] + call["completion"], "request"))
            if earlier := next(filter(None, map(self._episodes.get, reversed(starts))), None):
                # Episodes that have been alike so far are each continued once, and the last takes any retries.
                episode = earlier.pop(0) if len(earlier) > 1 else earlier[0]
            self._episodes.setdefault(whole, []).append(episode)
        return episode


def _starts(messages: list[Message]) -> list[int]:
    """A hash of each start of a conversation, from the empty one on. Agents often drop thoughts, so none count."""
    digest = xxhash.xxh3_64()
    hashes = [digest.intdigest()]
    for message in messages:
        calls = [call["function"] for call in message.get("tool_calls", ())]
        digest.update(ascii((message["role"], message["content"].strip(), calls)).encode())
        hashes.append(digest.intdigest())
    return hashes
