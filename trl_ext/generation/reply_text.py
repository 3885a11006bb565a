"""From sampled tokens to the text that a reward or a reader gets, and back to a message.

The tokens that frame a turn are left out, and all others stay, special or not. A thought that a model writes in a
channel of its own is put between `<think>` and `</think>`.
"""

import re
from contextlib import suppress
from typing import Any, NamedTuple

PART_OF_THE_TEXT = re.compile("think|thought|tool_call", re.IGNORECASE)  # even if a template writes it in every turn
NO_TEXT = ("bos", "eos", "pad", "unk", "sep", "cls")
GEMMA_THOUGHT = "<|channel>thought\n"


class Channels(NamedTuple):
    """How a model family marks its reasoning. A tokenizer belongs to the family if it has the first of `tokens`."""

    tokens: tuple[str, ...]
    opening: str  # a regex for the start of a thought
    closing: str  # a regex for its end
    # A regex for the header of any other channel, which may be incomplete while streaming. The default never matches.
    header: str = "(?!)"


IN_HEADER = r"(?:[^<]|<\|(?:channel|constrain)\|>)*"
HEADER_START = r"(?:<\|start\|>|<\|channel\|>|\A ?to(?==|\Z))"
FAMILIES = (
    Channels(  # gpt-oss and Muse
        ("<|message|>", "<|start|>", "<|channel|>", "<|constrain|>", "<|end|>", "<|eom|>"),
        rf"(?={HEADER_START})(?:<\|start\|>)?{IN_HEADER}?(?:<\|channel\|>analysis|to=self){IN_HEADER}<\|message\|>",
        r"<\|end\|>|<\|eom\|>|(?=<\|start\|>|<\|channel\|>)",
        rf"{HEADER_START}{IN_HEADER}(?:<\|message\|>)?",
    ),
    Channels(("<|channel>", "<channel|>"), r"<\|channel>\w*\n?", r"<channel\|>"),  # Gemma 4
    Channels(("<|content_thinking|>", "<|end_message|>"), r"<\|content_thinking\|>", r"<\|end_message\|>"),  # Inkling
)


class ReplyText:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, added = tokenizer, tokenizer.added_tokens_decoder
        known = {token.content for token in added.values()}
        self._channels = next((family for family in FAMILIES if family.tokens[0] in known), None)
        exchange, in_channels = _plain_exchange(tokenizer), self._channels.tokens if self._channels else ()
        framing = {
            token_id
            for token_id, token in added.items()
            if token.special and token.content in exchange and not PART_OF_THE_TEXT.search(token.content)
        }
        framing |= {getattr(tokenizer, f"{name}_token_id") for name in NO_TEXT}
        self._left_out = framing - {token_id for token_id, token in added.items() if token.content in in_channels}

    def decode(self, tokens: list[int], stop_tokens: tuple[int, ...]) -> str:
        kept = [token for token in tokens if token not in self._left_out and token not in stop_tokens]
        text = self._tokenizer.decode(kept, clean_up_tokenization_spaces=False)  # which would turn `a ,b` into `a,b`
        return _with_tags(text, self._channels) if self._channels else text

    def message(self, text: str) -> dict[str, Any]:
        """Turn decoded text into an assistant message, with its reasoning in the fields that chat templates read."""
        if not (self._channels and text.startswith("<think>")):
            return {"role": "assistant", "content": text}
        thought, _, answer = text.removeprefix("<think>").partition("</think>")
        return {"role": "assistant", "content": answer, "reasoning_content": thought, "thinking": thought}


def _plain_exchange(tokenizer: Any) -> str:
    turns = [{"role": role, "content": "Hello"} for role in ("user", "assistant")]
    with suppress(Exception):  # there may be no template, and one is a program that may raise anything
        return tokenizer.apply_chat_template(turns, tokenize=False)
    return ""


def _with_tags(text: str, channels: Channels) -> str:
    def tagged(match: re.Match[str]) -> str:
        return f"<think>{match[1]}" if match[2] is None else f"<think>{match[1]}</think>"

    text = re.sub(rf"(?:{channels.opening})(.*?)(?:({channels.closing})|\Z)", tagged, text, flags=re.DOTALL)
    text = text.replace("<channel|>", "</think>")  # closes a thought that the prompt opened
    return re.sub("|".join([channels.header, *map(re.escape, channels.tokens)]), "", text)
