"""Render conversations so that each trained turn stands in the context that it has at inference."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from os.path import commonprefix
from pathlib import Path
from typing import Any

from trl_ext.data.messages import SLOTS, Message, as_parts, is_trained, say
from trl_ext.data.problems import RowError
from trl_ext.errors import InputError, logger

MARKER = "\u2063reply\u2063"  # stands for a reply, to see what a template puts around one
OPEN_THOUGHT = re.compile(r"<([\w:]*think\w*)>\s*$")
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")

Render = Callable[..., str]


@dataclass
class MarkedText:
    """Text, and the character ranges of it that carry loss."""

    text: str
    spans: list[tuple[int, int]] = field(default_factory=list)


class Chat:
    """`tags` has, for each kind of medium that the model takes, the text that marks its place."""

    def __init__(self, tokenizer: Any, tags: dict[str, str] | None = None) -> None:
        self.tokenizer, self._tags = tokenizer, tags or {}
        ensure_chat_template(tokenizer)
        added = [token.content for token in tokenizer.added_tokens_decoder.values() if token.content.strip()]
        self._control_token = re.compile("|".join(map(re.escape, sorted(added, key=len, reverse=True))) or "(?!)")

    @cached_property
    def _takes_parts(self) -> bool:
        """A template for text alone would print a list of parts as Python does."""
        probe = [as_parts(say("user", MARKER))]
        try:
            return bool(self._tags) and MARKER in self.tokenizer.apply_chat_template(probe, tokenize=False)
        except Exception:  # a template is a program, and may raise anything
            return False

    def _for_template(self, message: Message) -> Message:
        if self._takes_parts:
            return as_parts(message)
        if SLOTS not in message:
            return message
        parts = (message := as_parts(message))["content"]
        return message | {"content": "".join(part.get("text") or self._tags[part["type"]] for part in parts)}

    @cached_property
    def _tails(self) -> tuple[str, str]:
        """What the template writes after a reply: if it is the last turn, and if a question follows."""
        render, exchange = self.renderer({}), [say("user", "Hello"), say("assistant", MARKER)]
        try:
            last, followed = render(exchange), render([*exchange, say("user", MARKER)])
        except RowError as error:
            raise InputError(f"A short conversation cannot be rendered: {error}") from None
        if MARKER not in last or followed.count(MARKER) < 2:
            raise InputError("The chat template leaves out the text of some turns. Set `chat_template_path`.")
        return last.rpartition(MARKER)[2], followed.split(MARKER)[-2]

    @cached_property
    def _closing_tokens(self) -> list[str]:
        """Some templates end the last turn with one token, and earlier turns with another."""
        if (last := self._ending[0]) is None:
            return []
        return [last] if last in self._tails[1] else [last, *self._control_token.findall(self._tails[1])[:1]]

    @cached_property
    def _ending(self) -> tuple[str | None, str]:
        """The token that ends a reply, and what the template writes after it."""
        tail = self._tails[0]
        if not (token := self._control_token.search(tail)):
            return None, tail
        # Some templates close a turn with several tokens. What only the last turn has is not among them.
        in_every_turn = len(commonprefix(self._tails))
        while token.group() != self.tokenizer.eos_token and (
            following := self._control_token.match(tail, token.end(), in_every_turn)
        ):
            token = following
        return token.group(), tail[token.end() :]

    @property
    def end_of_turn(self) -> str | None:
        return self._ending[0] or self.tokenizer.eos_token

    def without_control_tokens(self, text: str) -> str:
        """Keeps a tool's output from ending its turn and speaking as another."""
        special = {token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special}
        text = text.replace(MARKER[0], "")
        return self._control_token.sub(lambda it: f"{it[0][0]} {it[0][1:]}" if it[0] in special else it[0], text)

    def renderer(self, row: dict[str, Any]) -> Render:
        options = {"tools": row.get("tools"), **row.get("chat_template_kwargs", {}), "tokenize": False}

        contexts: list[tuple[list[Message], str]] = []  # the two sides of a pair have the same

        def render(messages: list[Message], add_generation_prompt: bool = False) -> str:
            if add_generation_prompt and contexts and contexts[0][0] == messages:
                return contexts[0][1]
            try:
                text = self.tokenizer.apply_chat_template(
                    list(map(self._for_template, messages)), add_generation_prompt=add_generation_prompt, **options
                )
            except Exception as error:  # a template is a program, and may raise anything
                raise RowError(f"the chat template refuses it: {error}") from None
            if add_generation_prompt:
                contexts[:] = [(messages, text)]
            return text

        return render

    def mark_replies(
        self, render: Render, messages: list[Message], first: int, notes: set[str], *, to_the_end: bool
    ) -> list[MarkedText]:
        """Mark the trained turns from `messages[first]` on. The first text is the whole conversation.

        A turn that the template rewrites once others follow gets a text of its own. `to_the_end` also marks what
        the template writes after the last end-of-turn token, as TRL does for completions.
        """
        texts = [MarkedText(render(messages))]
        for index in reversed(range(max(first, 1), len(messages))):
            if not is_trained(messages[index]):
                continue
            is_last = index == len(messages) - 1
            context = render(messages[:index], add_generation_prompt=True)
            through = texts[0].text if is_last else render(messages[: index + 1])
            served = self._serve(render, messages[: index + 1], context, through)
            if not (is_last and to_the_end and self._ending[0]):
                served = served.removesuffix(self._ending[1])
            if not self._ending[0]:
                served += self.tokenizer.eos_token or ""
            _check_rendering(messages[index], served[len(context) :], notes)
            home = next((text for text in texts if text.text.startswith(served)), None)
            if home is None:
                texts.append(home := MarkedText(served))
            home.spans.append((len(context), len(served)))
        return texts

    def mark_everything(self, render: Render, messages: list[Message], notes: set[str]) -> list[MarkedText]:
        """Mark the whole conversation, less the replies that have weight 0 or are trained in a text of their own."""
        whole, *branches = self.mark_replies(render, messages, 0, notes, to_the_end=False)
        holes = []
        if branches or any(message.get("weight") == 0 for message in messages):
            for index, message in enumerate(messages):
                if message["role"] == "assistant":
                    start, end = self._locate(render, messages, index, whole.text)
                    if not any(first <= start < last for first, last in whole.spans):
                        holes.append((start, end))
        starts, ends = [0, *(end for _, end in holes)], [*(start for start, _ in holes), len(whole.text)]
        return [MarkedText(whole.text, [*zip(starts, ends, strict=True), *whole.spans]), *branches]

    def _serve(self, render: Render, messages: list[Message], context: str, through: str) -> str:
        """The context, and then the last message as the model would have to write it."""
        reply = messages[-1]
        content, opened = reply["content"], OPEN_THOUGHT.search(context[-40:])
        closing = f"</{opened[1]}>" if opened else None
        if through.startswith(context):
            written = through[len(context) :]
            if closing is None or written.count(closing) == max(1, content.count(closing)):
                return through
        # The template disagrees with its own generation prompt, so the reply is put together here.
        if opened and closing:
            if content.lstrip().startswith(tag := opened.group().strip()):
                content = content.lstrip().removeprefix(tag).lstrip("\n")
            if closing not in content:
                content = f"{_reasoning(reply)}\n{closing}\n\n{content}"
        marked = render([*messages[:-1], reply | {"content": MARKER}])
        return context + content + marked.rpartition(MARKER)[2] if MARKER in marked else through

    def _locate(self, render: Render, messages: list[Message], index: int, whole: str) -> tuple[int, int]:
        """Where a reply and its end-of-turn token lie in the whole rendering."""
        stand_in = {key: value for key, value in messages[index].items() if key not in REASONING_FIELDS}
        marked = render([*messages[:index], stand_in | {"content": MARKER}, *messages[index + 1 :]])
        start = len(commonprefix([whole, marked]))
        end = max(start, len(whole) - len(commonprefix([whole[::-1], marked[::-1]])))
        stops = [place + len(token) for token in self._closing_tokens if (place := whole.find(token, end)) >= 0]
        return start, min(stops, default=end)


def ensure_chat_template(tokenizer: Any) -> None:
    if not tokenizer.chat_template:
        logger.warning(
            "The tokenizer has no chat template, so it gets a plain one (`User: ...`, `Assistant: ...`), "
            "which is saved with the model. Set `chat_template_path` for another."
        )
        tokenizer.chat_template = Path(__file__).with_name("plain_chat.jinja").read_text(encoding="utf-8")


def _reasoning(message: Message) -> str:
    return next((message[name] for name in REASONING_FIELDS if isinstance(message.get(name), str)), "")


def _check_rendering(message: Message, written: str, notes: set[str]) -> None:
    for call in message.get("tool_calls", ()):
        if call["function"]["name"] not in written:
            raise RowError("the chat template leaves out its `tool_calls`; set `chat_template_path` to one with tools")
    thought = _reasoning(message) or message["content"].partition("</think>")[0] * ("</think>" in message["content"])
    if thought.replace("<think>", "").strip() not in written:
        notes.add("the chat template drops the reasoning of a trained turn")
