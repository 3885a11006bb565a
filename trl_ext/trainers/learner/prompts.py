"""Read rows as prompts to sample from."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from trl_ext.data.examples import CheckedRow, Reader, is_conversational
from trl_ext.data.problems import BadRows
from trl_ext.data.sources import Source
from trl_ext.errors import InputError
from trl_ext.sequences import Example, TokenSequence


@dataclass(frozen=True)
class PromptReader(Reader):
    """Gives each conversation the run's tools and template options."""

    tools: list[dict[str, Any]] = field(default_factory=list)
    template_options: dict[str, Any] = field(default_factory=dict)
    needs_messages: bool = False

    def read(self, source: Source, bad_rows: BadRows) -> Iterator[CheckedRow]:
        for row in super().read(source, bad_rows):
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


def prompt_of(example: Example) -> TokenSequence:
    """All before the data's own answer, if the example has one."""
    sequence = example.sequences[0]
    return sequence[: min(sequence.scored_positions, default=len(sequence))]
