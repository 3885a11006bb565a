"""From sampled tokens to the text that a reward or a reader gets."""

import re
from typing import Any

PART_OF_THE_TEXT = re.compile("think|thought|tool_call", re.IGNORECASE)  # special tokens that rewards must see


class ReplyText:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, added = tokenizer, tokenizer.added_tokens_decoder.items()
        self._control = {number for number, it in added if it.special and not PART_OF_THE_TEXT.search(it.content)}

    def decode(self, tokens: list[int], stop_tokens: tuple[int, ...]) -> str:
        return self._tokenizer.decode([it for it in tokens if it not in self._control and it not in stop_tokens])
