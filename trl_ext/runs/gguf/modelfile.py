"""Ollama's Modelfile.

Before version 0.30, Ollama cannot run the Jinja template in a GGUF file, and guesses a Go template from it.
So we write one, from what the model's template puts around and between the turns.
"""

import re
from dataclasses import astuple, dataclass, replace
from typing import Any

from trl_ext.data.messages import Message, say
from trl_ext.data.problems import RowError
from trl_ext.data.template import WORD, Render
from trl_ext.runs.gguf.checks import conversations
from trl_ext.runs.probes import Probes

RUNS_JINJA = "0.30.0"
# Under transformers' name: Ollama's name, and what `trl-ext chat` uses. Ollama's own defaults cut off and penalise.
SAMPLING = {
    "temperature": ("temperature", 0.7),
    "top_k": ("top_k", 0),
    "top_p": ("top_p", 1.0),
    "min_p": ("min_p", 0.0),
    "repetition_penalty": ("repeat_penalty", 1.0),
}


@dataclass(frozen=True)
class Frame:
    """The text that a chat template puts around the messages."""

    opening: str  # before the first question, if there is no system prompt
    before_system: str
    after_system: str
    before_answer: str
    after_answer: str
    closing: str  # after the last question

    @classmethod
    def of(cls, render: Render) -> "Frame":
        """Raises `ValueError` if the template does not show each turn once."""
        question = say("user", WORD)
        opening, before, after, closing = render([question, say("assistant", WORD), question], True).split(WORD)
        try:
            before_system, after_system, _ = render([say("system", WORD), question], True).split(WORD)
        except (RowError, ValueError):  # it has no system turn, so a system prompt opens the first question
            before_system, after_system = opening, "\n\n"
        return cls(opening, before_system, after_system, before, after, closing)

    def render(self, messages: list[Message]) -> str:
        """What Ollama makes of `in_go`, for a conversation that ends with a question."""
        first, *rest = messages
        if first["role"] == "system":
            text, messages = self.before_system + first["content"] + self.after_system, rest
        else:
            text = self.opening
        for message in messages:
            is_answer = message["role"] == "assistant"
            text += self.before_answer + message["content"] + self.after_answer if is_answer else message["content"]
        return text + self.closing

    def in_go(self) -> str:
        opening, before_system, after_system, before_answer, after_answer, closing = map(_go_text, astuple(self))
        return "\n".join(
            [
                "{{- if .System }}" + before_system + "{{ .System }}" + after_system,
                "{{- else }}" + opening + "{{ end }}",
                "{{- range $i, $message := .Messages }}",
                "{{- $last := eq (len (slice $.Messages $i)) 1 }}",
                '{{- if eq .Role "assistant" }}' + before_answer + "{{ .Content }}",
                "{{- if not $last }}" + after_answer + "{{ end }}",
                '{{- else if ne .Role "system" }}{{ .Content }}',
                "{{- if $last }}" + closing + "{{ end }}",
                "{{- end }}",
                "{{- end }}",
            ]
        )


def modelfile(file: str, probes: Probes, stops: list[int], sampling: dict[str, Any], bos: str) -> tuple[str, list[str]]:
    """Its text, and warnings. `bos` is what Ollama itself puts before each prompt."""
    lines, warnings, system = [f"FROM ./{file}"], [], probes.system_prompt
    holds_system = bool(system and _can_hold(system))
    if not probes.is_chat:
        lines.append("TEMPLATE {{ .Prompt }}")
    elif frame := _frame(probes, bos):
        if system and not holds_system:  # in the template, any text can be escaped
            frame = replace(frame, opening=frame.before_system + system + frame.after_system)
        lines.append(f'TEMPLATE """{frame.in_go()}"""')
    else:
        lines.append(f"REQUIRES {RUNS_JINJA}")
        warnings.append(
            f"The chat template has no simple form in Go, so the Modelfile needs Ollama {RUNS_JINJA} or later."
        )
        if system and not holds_system:
            warnings.append("A Modelfile cannot hold the run's system prompt, so send that with each request.")
    if holds_system:
        lines.append(f'SYSTEM """{system}"""')
    texts = [probes.tokenizer.decode([token]) for token in stops]
    # Ollama also stops at the end tokens in the file itself, so one that cannot be written here is not lost.
    lines += [f'PARAMETER stop """{text}"""' for text in texts if text and _can_hold(text)]
    lines += [f"PARAMETER {name} {_number(sampling.get(key), default)}" for key, (name, default) in SAMPLING.items()]
    return "\n".join(lines) + "\n", warnings


def _frame(probes: Probes, bos: str) -> Frame | None:
    """The frame, if it gives the template's own text for every test conversation."""
    render = probes.encoder.chat.renderer({})
    try:
        frame = Frame.of(render)
    except (RowError, ValueError):
        return None
    # Ollama cannot trim a message, so one with spaces at its ends would be held against a frame that is right.
    trimmed = [[say(turn["role"], turn["content"].strip()) for turn in each] for each in conversations(probes)]
    if any(frame.render(messages) != render(messages, True) for messages in trimmed):
        return None
    return replace(frame, opening=frame.opening.removeprefix(bos), before_system=frame.before_system.removeprefix(bos))


def _number(value: Any, default: float) -> float:
    return default if value is None else type(default)(value)


def _can_hold(text: str) -> bool:
    """A Modelfile has no escapes: three quotes end a value, and Ollama drops what is not printable."""
    return '"""' not in text and re.sub("[\n\t]", "", text).isprintable()


def _go_text(text: str) -> str:
    """An action that prints `text`. Nothing in it can act as a part of the template, or end the Modelfile's value."""
    escapes = {"\n": r"\n", "\\": r"\\", '"': r"\x22"}
    escaped = (escapes.get(letter, letter if letter.isprintable() else f"\\U{ord(letter):08x}") for letter in text)
    return '{{ "' + "".join(escaped) + '" }}'
