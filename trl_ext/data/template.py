"""Give a chat template messages in the form that it takes. Short trial conversations show which that is."""

import json
import re
from collections.abc import Callable
from functools import cached_property
from os.path import commonprefix
from pathlib import Path
from typing import Any

from trl_ext.data import quoting
from trl_ext.data.messages import SLOTS, Message, as_parts, say, without_media
from trl_ext.data.problems import RowError, UnusableRow
from trl_ext.data.quoting import Quoter
from trl_ext.errors import logger

MARKER = "\u2063reply\u2063"  # stands for a reply, to see what a template puts around one
WORD = "tRiAl"  # like MARKER, for where a template may escape what is not ASCII
CALLED = "lOoK"  # the function in a trial call
WITHIN_A_TURN = re.compile('think|thought|tool_call|"', re.IGNORECASE)  # tokens that a reply may write itself
ID_LENGTH = 9  # Mistral's templates refuse a call whose id has another
QUESTION = say("user", "Hello")
# Templates that come with TRL and show tools, calls and results, each under the tokens that frame its turns.
WITH_TOOLS = {
    ("<|im_start|>", "<|im_end|>"): "qwen3_instruct_2507",
    ("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"): "llama3_1",
}

Render = Callable[..., str]


class Template:
    """Renders messages with a tokenizer's chat template.

    `tags` gives, for each kind of media that the model takes, the text that marks an item's place.
    """

    def __init__(self, tokenizer: Any, tags: dict[str, str] | None = None) -> None:
        self.tokenizer, self._tags = tokenizer, tags or {}
        ensure_chat_template(tokenizer)
        added = [token for token in tokenizer.added_tokens_decoder.values() if token.content.strip()]
        self.control_token = quoting.any_of(token.content for token in added)
        self._special = {token.content for token in added if token.special}

    def renderer(self, row: dict[str, Any], is_foreign: bool = False) -> Render:
        """A function that renders messages with this row's tools and template options.

        With `is_foreign`, all text is treated like a tool's output: no special token in it is meant as one.
        """
        options = {"tools": self._tools(row.get("tools")), **row.get("chat_template_kwargs", {})}
        options = {name: self.quote(value) if isinstance(value, list) else value for name, value in options.items()}
        contexts: list[tuple[list[Message], str]] = []  # caches the last prompt, which both sides of a pair share

        def render(messages: list[Message], add_generation_prompt: bool = False) -> str:
            if add_generation_prompt and contexts and contexts[0][0] == messages:
                return contexts[0][1]
            given = [self._as_given(message, is_foreign) for message in self._adapted(messages)]
            try:
                text = self.tokenizer.apply_chat_template(
                    given, **options | {"tokenize": False, "add_generation_prompt": add_generation_prompt}
                )
            except Exception as error:  # a template is a program, and may raise anything
                raise RowError(f"the chat template refuses it: {error}") from None
            if quoting.ESCAPED_MARKS.search(text) and quoting.has_marks(
                json.dumps(given, ensure_ascii=False, default=str)
            ):
                raise UnusableRow("it quotes a control token where the chat template cannot keep that as text")
            if add_generation_prompt:
                contexts[:] = [(messages, text)]
            return text

        return render

    @cached_property
    def quote(self) -> Quoter:
        """Quotes the tokens that open or close a turn. Others, such as `<think>` or the user's own, stay tokens."""
        tokenizer = self.tokenizer
        if getattr(tokenizer, "sanitize_control_tokens", False):  # inference keeps all of these as text
            own = tokenizer.chat_control_tokens
            in_template = self.control_token.findall(str(tokenizer.chat_template))
            return Quoter(tokenizer, self._special.union(in_template if own is None else own))
        return Quoter(tokenizer, self._turn_tokens)

    @cached_property
    def _quote_foreign(self) -> Quoter:
        return Quoter(self.tokenizer, self._special | self._turn_tokens | self._around_results)

    @cached_property
    def _turn_tokens(self) -> set[str]:
        question, answer = say("user", MARKER), say("assistant", MARKER)
        between = self._try([question, answer, question]).partition(MARKER)[2]
        last = self._try([QUESTION, answer]).partition(MARKER)[2]
        # A system turn may render more than its bounds, such as a list of tools, so only its special tokens count.
        openings = "".join(self._try([say(role, WORD), QUESTION]) for role in ("system", "developer"))
        tokens = self._tags_in(between + last) | (self._tags_in(openings) | self._around_results) & self._special
        tokens |= {self.tokenizer.bos_token, self.tokenizer.eos_token, self.tokenizer.pad_token} & self._special
        return {token for token in tokens if not WITHIN_A_TURN.search(token)}

    @cached_property
    def _around_results(self) -> set[str]:
        """The token that ends a turn of calls, and those around a tool's result."""
        messages = _trial_call(as_text=self._needs_text_arguments)
        called, answered = self._try(messages[:2]), self._try(messages)
        end_of_call = "".join(self.control_token.findall(called)[-1:])
        return self._tags_in(end_of_call + answered[len(commonprefix([called, answered])) :])

    def _tags_in(self, text: str) -> set[str]:
        """The control tokens in `text`, without the ordinary words that are added tokens too."""
        return {token for token in self.control_token.findall(text) if token in self._special or token[0] in "<["}

    def _adapted(self, messages: list[Message]) -> list[Message]:
        if any(message["role"] == "developer" for message in messages) and not self._shows_developer:
            messages = _with_developer_as_system(messages)
        if any("tool_calls" in message for message in messages):
            if self._needs_text_arguments:
                messages = list(map(_with_text_arguments, messages))
            if self._needs_call_ids:
                messages = _with_call_ids(messages)
        return messages

    def _as_given(self, message: Message, is_foreign: bool) -> Message:
        quote = self._quote_foreign if is_foreign or message["role"] == "tool" else self.quote
        if self._takes_parts:
            return quote(as_parts(message))
        if SLOTS in message:
            parts = quote(as_parts(message)["content"])
            content = "".join(part.get("text") or self._tags[part["type"]] for part in parts)
            return quote(without_media(message)) | {"content": content}
        return message | {"content": quote(message["content"])} if len(message) == 2 else quote(message)

    def _tools(self, tools: list[Any] | None) -> list[Any] | None:
        if not tools or all("function" in tool for tool in tools) or self._shows_bare_tools:
            return tools
        return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]

    def _try(self, messages: list[Message], **options: Any) -> str:
        """Render a trial conversation. Returns "" if the template refuses it."""
        return self._try_as_they_are(list(map(as_parts, messages)) if self._takes_parts else messages, **options)

    def _try_as_they_are(self, messages: list[Message], **options: Any) -> str:
        try:
            return self.tokenizer.apply_chat_template(messages, tokenize=False, **options)
        except Exception:  # a template is a program, and may raise anything
            return ""

    @cached_property
    def _takes_parts(self) -> bool:
        """Whether content must be a list of parts. A text-only template would print that list as Python does."""
        question = say("user", MARKER)
        wants_parts = bool(self._tags) or MARKER not in self._try_as_they_are([question])
        return wants_parts and MARKER in self._try_as_they_are([as_parts(question)])

    @cached_property
    def _shows_developer(self) -> bool:
        return WORD in self._try([say("developer", WORD), QUESTION])

    @cached_property
    def _needs_text_arguments(self) -> bool:
        """Whether a call's arguments must be JSON text, as the template fails on a dict or prints its `repr`."""
        from_object, from_text = (self._try(_trial_call(as_text)[:2]) for as_text in (False, True))
        is_shown = WORD in from_object and str({WORD: 1}) not in from_object
        return not is_shown and json.dumps({WORD: 1}) in from_text

    @cached_property
    def _needs_call_ids(self) -> bool:
        as_text = self._needs_text_arguments
        return not self._try(_trial_call(as_text, has_id=False)) and bool(self._try(_trial_call(as_text)))

    @cached_property
    def lost_of_calls(self) -> str | None:
        """What the template does not show of a tool call, if anything."""
        text = self._try(_trial_call(self._needs_text_arguments)[:2])
        if WORD in text:
            return None
        return "the names of a tool call's arguments" if CALLED in text else "`tool_calls`"

    @cached_property
    def advice_for_tools(self) -> str:
        """Names a template that shows tools: one whose tokens the model knows, if there is any."""
        known = {token.content for token in self.tokenizer.added_tokens_decoder.values()}
        in_use = set(self.control_token.findall(str(self.tokenizer.chat_template)))
        tokens = max(WITH_TOOLS, key=lambda tokens: (known.issuperset(tokens), in_use.issuperset(tokens)))
        advice = f"use one that has tools, such as TRL's with `--chat_template_path {WITH_TOOLS[tokens]}"
        missing = " ".join(f"'{token}'" for token in tokens if token not in known)
        return f"{advice} --added_tokens {missing}`" if missing else f"{advice}`"

    @cached_property
    def _shows_bare_tools(self) -> bool:
        tool = {"name": WORD, "description": "Looks.", "parameters": {"type": "object", "properties": {}}}
        return WORD in self._try([QUESTION], tools=[tool])


def ensure_chat_template(tokenizer: Any) -> None:
    if not tokenizer.chat_template:
        logger.warning(
            "The tokenizer has no chat template, so it gets a plain one (`User: ...`, `Assistant: ...`), "
            "which is saved with the model. Set `chat_template_path` for another."
        )
        tokenizer.chat_template = Path(__file__).with_name("plain_chat.jinja").read_text(encoding="utf-8")


def _trial_call(as_text: bool, has_id: bool = True) -> list[Message]:
    call = {"type": "function", "function": {"name": CALLED, "arguments": {WORD: 1}}}
    messages = [QUESTION, say("assistant", "") | {"tool_calls": [call]}, say("tool", "Seen")]
    if as_text:
        messages = list(map(_with_text_arguments, messages))
    return _with_call_ids(messages) if has_id else messages


def _with_developer_as_system(messages: list[Message]) -> list[Message]:
    """Turn developer turns into system turns, merged with one just before, since many templates take only one."""
    result: list[Message] = []
    for message in messages:
        if message["role"] != "developer":
            result.append(message)
        elif result and result[-1]["role"] == "system" and SLOTS not in message:
            result[-1] = result[-1] | {"content": f"{result[-1]['content']}\n\n{message['content']}"}
        else:
            result.append(message | {"role": "system"})
    return result


def _with_text_arguments(message: Message) -> Message:
    calls = []
    for call in message.get("tool_calls", ()):
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False, default=str)
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return message | {"tool_calls": calls} if calls else message


def _with_call_ids(messages: list[Message]) -> list[Message]:
    """Give each call a valid id. A result gets the id of the call that it names, or of the first unanswered one."""
    result, count = [], 0
    waiting: list[tuple[Any, str]] = []
    for message in messages:
        if "tool_calls" in message:
            calls, waiting = [], []
            for call in message["tool_calls"]:
                count += 1
                old = call.get("id")
                new = old if len(str(old or "")) == ID_LENGTH else str(count).zfill(ID_LENGTH)
                calls.append(call | {"id": new})
                waiting.append((old, new))
            message = message | {"tool_calls": calls}
        elif message["role"] == "tool" and waiting:
            index = next((index for index, (old, _) in enumerate(waiting) if old == message.get("tool_call_id")), 0)
            message = message | {"tool_call_id": waiting.pop(index)[1]}
        result.append(message)
    return result
