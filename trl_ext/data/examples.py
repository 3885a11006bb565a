"""Turn a source's rows into checked examples."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain, groupby, islice
from typing import Any, NamedTuple

from trl_ext.data import media_rows, unused
from trl_ext.data.calls import read_tools
from trl_ext.data.columns import ALIASES, Columns, list_columns, normalise, renamed
from trl_ext.data.episodes import Line, by_episode, lines_of
from trl_ext.data.layouts import Purpose, Row, check_one_prompt, ends_with_a_question, rewrite
from trl_ext.data.lists import read_list
from trl_ext.data.logs import is_call
from trl_ext.data.media_cells import CellReader
from trl_ext.data.messages import from_json, without_nulls
from trl_ext.data.problems import BadRows, RowError, describe
from trl_ext.data.prompt_keys import Episode
from trl_ext.data.sources import Source
from trl_ext.data.tasks import TASKS, MissingField
from trl_ext.errors import InputError

ALWAYS_CONSUMED = frozenset(("messages", "prompt", "system", "tools", "chat_template_kwargs"))
TURN_FIELDS = frozenset(("messages", "prompt", "completion", "instruction", "input", "output"))
SYSTEM_NAMES = frozenset(("system", *ALIASES["system"]))
ROWS_AHEAD = 64  # how many of the first rows show what kind of file it is


class CheckedRow(NamedTuple):
    number: int  # counted from 1 over the whole source
    file: str
    number_in_file: int
    values: Row  # in TRL's layout
    columns: Row  # all others, for the user's own functions
    unused: tuple[str, ...] = ()  # the columns that are filled and give the model no tokens

    @property
    def where(self) -> str:
        return locate(self.file, self.number_in_file)


ReadRows = Callable[[Source, BadRows], Iterator[CheckedRow]]  # as `Reader.read`


@dataclass(frozen=True)
class Reader:
    """How to read rows for one task."""

    task: str
    text_field: str = "text"
    formatting_func: Callable[[Row], str] | None = None
    numbers: Callable[[Row], tuple[float, ...]] | None = None  # reads what a loss needs beside the tokens
    needs_turns: bool = False  # read the prompt and answer, even where a row also has a `text`
    keeps_lists: bool = False  # keep all of a row's `completions`, and not only the best and the worst

    @property
    def layout(self) -> str:
        """The name of the form that its rows have."""
        return f"{self.task} lists" if self.keeps_lists else self.task

    def read(self, source: Source, bad_rows: BadRows) -> Iterator[CheckedRow]:
        """Yield the good rows, and add the others to `bad_rows`."""
        rows = source.rows()
        ahead = list(islice(rows, ROWS_AHEAD))
        first_rows, lines = [raw for _, _, raw in ahead], lines_of(chain(ahead, rows))
        if any(map(is_call, first_rows)):
            lines = by_episode(lines, source, self.task)
        elif "episode" in dict(source.columns):
            raise InputError(f"`columns` names an `episode`, and {source.name} is no log of requests and responses.")
        for row in _with_episodes(self._checked(lines, first_rows, source, bad_rows)):
            if source.keeps is None or source.keeps(row.values):
                yield row

    def _checked(
        self, lines: Iterable[Line], first_rows: list[Any], source: Source, bad_rows: BadRows
    ) -> Iterator[tuple[str | None, CheckedRow]]:
        """Yield each good row after the name of its episode."""
        first_kind = None
        purpose = replace(Purpose.of(self.task, source.columns, first_rows), keeps_lists=self.keeps_lists)
        seen = _Seen(has_system=any(map(_has_system, first_rows)))
        for number, file, number_in_file, raw, episode in lines:
            try:
                values, others, left_out = self._check(raw, source, file, purpose, seen)
                if number == 1 and not media_rows.row_media(values):
                    media_rows.warn_of_unused(others, source.name)
                kind = "messages" if is_conversational(values) else "plain text"
                first_kind = first_kind or kind
                if kind != first_kind:
                    fix = "read it with `as_chat`" if _has_system(raw) else "use one layout throughout"
                    raise RowError(f"it holds {kind}, but earlier rows hold {first_kind}; {fix}")
            except RowError as error:
                if source.reports_bad_rows:
                    bad_rows.add(locate(file, number_in_file), error)
            else:
                if source.reports_bad_rows and not seen.unused.issuperset(left_out):
                    unused.report([name for name in left_out if name not in seen.unused], values, source.name)
                    seen.unused.update(left_out)
                row = CheckedRow(number, file, number_in_file, values, others, left_out)
                yield episode if isinstance(values.get("prompt"), list) else None, row

    def _check(
        self, raw: Any, source: Source, file: str, purpose: Purpose, seen: "_Seen"
    ) -> tuple[Row, Row, tuple[str, ...]]:
        if isinstance(raw, RowError):
            raise raw
        if not isinstance(raw, dict | Mapping):
            raise RowError(f"it is {describe(raw)}; a row must be an object with named fields")
        row, as_chat = self._fields(raw, source.columns), source.as_chat
        if self.task in ("preference", "ranking"):
            check_one_prompt(row)
        has_media_column = not media_rows.ALL_COLUMNS.isdisjoint(row)
        cells = media_rows.take_cells(row) if has_media_column else {}
        set_aside = {}
        if "messages" in row and "prompt" in purpose.mapped and "messages" not in purpose.mapped:
            set_aside["messages"] = row.pop("messages")
        if self._takes_text(row, purpose, needs_turns=as_chat or has_media_column):
            task = TASKS["text"]
        else:
            task = TASKS[self.task]
            rewrite(row, purpose)
            seen.check_prompt(row, self.task)
        if as_chat or has_media_column or seen.has_system:
            row.setdefault("system", None)  # as for any file with a system column
        try:
            values = read_list(row, task, self.numbers) if self.keeps_lists else task(row)
        except MissingField as error:
            if self.task in ("sft", "text") and row.keys() >= {"chosen", "rejected"}:
                fix = ", or `--columns completion=chosen`" if isinstance(raw.get("chosen"), str) else ""
                raise RowError(f"it is a pair, and this trains on one answer; use a method such as DPO{fix}") from None
            if self.task in ("preference", "ranking") and are_scored_answers(set(row)):
                fix = "use RFT, or make pairs with `trl-ext data convert --task preference`"
                raise RowError(f"it is one scored answer, and this trains on pairs; {fix}") from None
            flag = unused.as_flag(unused.likely_fields(map(str, raw), taken=row) or {"FIELD": "COLUMN"})
            raise RowError(f"{error}; {list_columns(raw)}; name yours with `{flag}`") from None
        if as_chat and not is_conversational(values):
            raise RowError("it has no prompt and answer for `as_chat` to make turns of")
        media_rows.attach(values, cells, CellReader(file, source.allow_media_urls))
        if self.numbers and not self.keeps_lists:
            values["numbers"] = self.numbers(row)
        if row.get("tools") is not None and (tools := read_tools(row["tools"])):
            values["tools"] = tools
        if options := row.get("chat_template_kwargs"):
            values["chat_template_kwargs"] = without_nulls(from_json(options, "chat_template_kwargs"))
            if not isinstance(values["chat_template_kwargs"], dict):
                raise RowError("`chat_template_kwargs` must be an object")
        others = {name: value for name, value in row.items() if name not in values and name not in ALWAYS_CONSUMED}
        return values, others, _left_out(row | set_aside, values)

    def _takes_text(self, row: Row, purpose: Purpose, needs_turns: bool) -> bool:
        """Whether to read the row's `text`. It wins over columns whose layout must be guessed, but not over TRL's."""
        if self.task not in ("sft", "text") or not isinstance(row.get("text"), str) or not row["text"].strip():
            return False
        if self.task == "text":
            return True
        if needs_turns or self.needs_turns or not TURN_FIELDS.isdisjoint(purpose.mapped):
            return False
        return all(row.get(name) is None for name in ("input_ids", "completion_ids", "messages", "completion"))

    def _fields(self, raw: Any, columns: Columns) -> Row:
        if self.formatting_func:
            return {"text": self.formatting_func(raw)} | _media_columns(raw)
        if self.text_field != "text":
            columns += (("text", self.text_field),)
        row = renamed(raw, columns)
        return {"text": row["text"]} | _media_columns(row) if any(name == "text" for name, _ in columns) else row


@dataclass
class _Seen:
    """What a source's other rows say about the next one."""

    has_system: bool
    has_prompts: bool = False
    unused: set[str] = field(default_factory=set)

    def check_prompt(self, row: Row, task: str) -> None:
        if "prompt" in row:
            self.has_prompts = True
        elif self.has_prompts and task in ("preference", "ranking") and isinstance(row.get("chosen"), str):
            raise RowError(f"it has no `prompt`, though earlier rows have one; {list_columns(row)}")


def _with_episodes(rows: Iterable[tuple[str | None, CheckedRow]]) -> Iterator[CheckedRow]:
    for name, group in groupby(rows, lambda named: named[0]):
        if name is None:
            yield from (row for _, row in group)
        else:
            calls = [row for _, row in group]
            episode = Episode.of(name, [call.values for call in calls])
            yield from (call._replace(values=call.values | {"episode": episode}) for call in calls)


def _has_system(raw: Any) -> bool:
    return isinstance(raw, Mapping) and any(normalise(str(name)) in SYSTEM_NAMES for name in raw)


def _left_out(row: Row, values: Row) -> tuple[str, ...]:
    """The names of the filled columns whose content does not reach the model."""
    names = [name for name in row if name not in values and unused.is_filled(row[name])]
    return tuple(name for name in names if name not in ALWAYS_CONSUMED or not _is_within(row[name], values))


def _is_within(cell: Any, values: Row) -> bool:
    """Whether the checked `values` contain this cell's text, or the texts of its messages."""
    texts = [text for value in values.values() for text in _texts(value)]
    return all(any(part.strip() in text for text in texts) for part in _texts(cell))


def _texts(value: Any) -> list[str]:
    if isinstance(value, str) and value.startswith("["):
        with suppress(RowError):
            value = from_json(value, "a cell")
    if isinstance(value, list):
        contents = [turn.get("content", turn.get("value")) for turn in value if isinstance(turn, dict)]
        return [content for content in contents if isinstance(content, str)]
    return [value] if isinstance(value, str) else []


def _media_columns(row: Row) -> Row:
    """A row's media columns. They are kept beside a lone `text`, so that they are refused and not silently lost."""
    return {name: row[name] for name in media_rows.ALL_COLUMNS.intersection(row)}


def locate(file: str, number: int) -> str:
    return f"{file}, row {number}"


def is_conversational(values: Row) -> bool:
    return "messages" in values or isinstance(values.get("prompt"), list)


def are_scored_answers(fields: set[str]) -> bool:
    """Whether rows with these fields have one answer each, and its score."""
    return "score" in fields and not fields & {"chosen", "rejected", "completions"}


def fields_of(source: Source) -> set[str]:
    """The fields that a source's first rows have or give, under TRL's names. Tokens count as their field."""
    names = {field for field, _ in source.columns}
    for raw, row in _first_rows(source):
        names |= {normalise(str(name)) for name in raw} - {normalise(column) for _, column in source.columns}
        names.update(row)
    names |= {field for field in ("completion", "chosen", "rejected") if f"{field}_ids" in names}
    return names | {field for field, others in ALIASES.items() if not names.isdisjoint(others)}


def _first_rows(source: Source) -> Iterator[tuple[Any, Row]]:
    """Each as it is written, and as the layouts rewrite it before the task is known."""
    raws = [raw for _, _, raw in islice(source.rows(), 20) if isinstance(raw, Mapping)]
    purpose = Purpose.of(None, source.columns, raws)
    for raw in raws:
        row: Row = {}
        with suppress(RowError):  # reading it for its task will name the fault
            row = renamed(dict(raw), source.columns)
            rewrite(row, purpose)
        yield raw, row


def is_log(source: Source) -> bool:
    return any(is_call(raw) for _, _, raw in islice(source.rows(), ROWS_AHEAD))


def guess_task(source: Source) -> str:
    fields = fields_of(source)
    if any(is_call(raw) for raw, _ in _first_rows(source)):
        return "unpaired" if "label" in fields else "sft"
    has_completion = bool(fields & {"completion", "messages"}) or {"question", "answer"} <= fields
    if {"label", "completion"} <= fields and not fields & {"rejected", "completions", "score"}:
        return "unpaired"
    if fields & {"chosen", "rejected", "completions", "rejected_images"} or {"completion", "score"} <= fields:
        return "preference"
    if "label" in fields and (has_completion or {"prompt", "answer"} <= fields):
        return "unpaired"
    may_be_prompts = "messages" in fields and not fields & {"completion", "answer"}
    if may_be_prompts and all(ends_with_a_question(row.get("messages")) for _, row in _first_rows(source)):
        return "prompt"
    if has_completion or "input_ids" in fields or ("segments" in fields and "text" not in fields):
        return "sft"
    if fields & {"prompt", "instruction"}:
        _ask_about_pairs(source)
        return "prompt"
    if "text" in fields or not fields:  # with no readable row, any task will name what is wrong
        return "text"
    written = dict.fromkeys(name for raw, _ in _first_rows(source) for name in raw)
    raise InputError(
        f"Cannot tell what {source.name} is for, as it has no layout that is known: {list_columns(written)}. "
        "Say which is which, as in `--columns prompt=Frage,completion=Antwort` or `--columns messages=Dialog`."
    )


def _ask_about_pairs(source: Source) -> None:
    """Refuse to guess the task `prompt` where other columns look like a chosen and a rejected answer."""
    first = next((raw for _, _, raw in source.rows() if isinstance(raw, Mapping)), {})
    likely = unused.likely_fields(map(str, first))
    if "answer" not in fields_of(source) and likely.keys() >= {"chosen", "rejected"}:
        pair = {side: likely[side] for side in ("chosen", "rejected")}
        raise InputError(
            f"Cannot tell what {source.name} is for, as `{pair['chosen']}` and `{pair['rejected']}` would go unused. "
            f"For pairs, use `{unused.as_flag(dict(source.columns) | pair)}`. For prompts alone, use `--task prompt`."
        )
