"""Read rows as prompts to sample from."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import xxhash

from trl_ext.data.examples import CheckedRow, Reader, fields_of, is_conversational, locate
from trl_ext.data.messages import say
from trl_ext.data.problems import BadRows, RowError
from trl_ext.data.sources import RawRow, Source
from trl_ext.errors import InputError
from trl_ext.generation.agents.runner import ROW
from trl_ext.generation.episodes import NO_PROMPT
from trl_ext.sequences import Example, TokenSequence

LONGEST_NAME = 300  # characters


@dataclass(frozen=True)
class PromptReader(Reader):
    """Gives each conversation the run's tools and template options."""

    tools: list[dict[str, Any]] = field(default_factory=list)
    template_options: dict[str, Any] = field(default_factory=dict)
    needs_messages: bool = False
    has_environment: bool = False  # then a row needs no prompt

    def read(self, source: Source, bad_rows: BadRows) -> Iterator[CheckedRow]:
        for row in super().read(_with_stand_ins(source) if self.has_environment else source, bad_rows):
            if (self.needs_messages or self.template_options) and not is_conversational(row.values):
                raise InputError(
                    f"{row.where} is plain text, and tools, environments and `chat_template_kwargs` need messages. "
                    "Read it with `as_chat`."
                )
            if self.tools:
                row.values["tools"] = self.tools
            if self.template_options:
                row.values["chat_template_kwargs"] = self.template_options | row.values.get("chat_template_kwargs", {})
            yield row


class AgentReader(Reader):
    """An agent makes its own prompts, so it takes rows of any layout. A row's `prompt` only names it, here."""

    def read(self, source: Source, bad_rows: BadRows) -> Iterator[CheckedRow]:
        if source.columns or source.as_chat:
            raise InputError("An agent is given each row as it is, so leave out `columns` and `as_chat`.")
        for number, (file, number_in_file, raw) in enumerate(source.rows(), 1):
            if not isinstance(raw, Mapping):
                error = raw if isinstance(raw, RowError) else RowError("a row must be an object with named fields")
                if source.reports_bad_rows:
                    bad_rows.add(locate(file, number_in_file), error)
                continue
            values = {"prompt": [say("user", _name_of(raw))]}
            if source.keeps is None or source.keeps(values):
                yield CheckedRow(number, file, number_in_file, values, {**raw, ROW: dict(raw)})


def _name_of(row: Mapping[str, Any]) -> str:
    """Short enough for any context, and the same for two rows only if they are the same task."""
    prompt = row.get("prompt")
    text = prompt if isinstance(prompt, str) and prompt.strip() else _as_text(row)
    text = text.encode(errors="replace").decode()
    return text if len(text) <= LONGEST_NAME else f"{text[:LONGEST_NAME]}... {_digest(text)}"


def _as_text(row: Mapping[str, Any]) -> str:
    """The same in any order of the columns, and in any process: the addresses of objects are left out."""
    ordered = {name: row[name] for name in sorted(row, key=str)}
    return json.dumps(ordered, ensure_ascii=False, default=lambda value: re.sub(r" at 0x\w+", "", str(value)))


def _digest(text: str) -> str:
    return xxhash.xxh3_64_hexdigest(text.encode(errors="replace"))


def _with_stand_ins(source: Source) -> Source:
    """The same rows, with `NO_PROMPT` for each prompt that is absent or empty.

    Rows are held out by their prompts, so it also has a digest of the row.
    """
    has_prompts = bool(fields_of(source) & {"prompt", "messages", "instruction"})

    def rows() -> Iterator[RawRow]:
        for file, number, raw in source.rows():
            if isinstance(raw, Mapping) and (not has_prompts or raw.get("prompt") == [say("user", "")]):
                raw = {**raw, "prompt": [say("user", f"{NO_PROMPT} {_digest(_as_text(raw))}")]}
            yield file, number, raw

    return replace(source, rows=rows)


def prompt_of(example: Example) -> TokenSequence:
    """All before the data's own answer, if the example has one."""
    sequence = example.sequences[0]
    return sequence[: min(sequence.scored_positions, default=len(sequence))]
