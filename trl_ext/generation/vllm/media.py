"""Give vLLM a prompt's images and clips. It makes their tokens itself, which must come out as the trainer's."""

import base64
import io
from dataclasses import dataclass
from typing import Any

from trl_ext.errors import InputError
from trl_ext.generation.interface import Prompt
from trl_ext.media.decoding import library
from trl_ext.media.item import MediaItem
from trl_ext.media.processing import MediaProcessor


@dataclass(frozen=True)
class MediaRequests:
    """Builds requests with media, which are sent decoded, upright and resampled so that both sides see the same."""

    processor: MediaProcessor

    def for_engine(self, prompt: Prompt) -> dict[str, Any]:
        data: dict[str, list[Any]] = {}
        for *_, item in prompt.media:
            loaded = self.processor.load(item)
            data.setdefault(item.kind, []).append(loaded if item.kind == "image" else (loaded, self.processor.rate))
        return {"prompt_token_ids": self._with_tags(prompt), "multi_modal_data": data}

    def for_server(self, prompt: Prompt) -> dict[str, Any]:
        parts = [{"type": f"{item.kind}_url", "url": self._url(item)} for *_, item in prompt.media]
        return {"token_ids": self._with_tags(prompt), "content_parts": parts}

    def _with_tags(self, prompt: Prompt) -> list[int]:
        """The prompt's tokens with each media item collapsed to one tag. Only the text around an item is re-encoded."""
        tokenizer, tokens = self.processor.processor.tokenizer, list(prompt.tokens)
        for start, end, item in reversed(prompt.media):
            expansion = self.processor.expand(item)[0]
            opening, _, closing = expansion.partition(tokenizer.decode(tokens[start:end]))
            first = next(index for index in range(start, -1, -1) if opening in tokenizer.decode(tokens[index:start]))
            last = next(
                index for index in range(end, len(tokens) + 1) if closing in tokenizer.decode(tokens[end:index])
            )
            text = tokenizer.decode(tokens[first:last]).replace(expansion, self.processor.tags[item.kind])
            tokens[first:last] = tokenizer.encode(text, add_special_tokens=False)
        return tokens

    def _url(self, item: MediaItem) -> str:
        loaded, file = self.processor.load(item), io.BytesIO()
        if item.kind == "image":
            loaded.save(file, "PNG", compress_level=1)
        else:
            library("soundfile").write(file, loaded, self.processor.rate, "FLOAT", format="WAV")
        kind = "image/png" if item.kind == "image" else "audio/wav"
        return f"data:{kind};base64,{base64.b64encode(file.getvalue()).decode()}"


def check_expanded(prompt: Prompt, theirs: list[int] | None) -> None:
    if prompt.media and theirs != list(prompt.tokens):
        raise InputError(
            f"vLLM made other tokens of a prompt with media than the trainer ({len(theirs or ())} against "
            f"{len(prompt.tokens)}). Serve the model with this run's processor settings, or set `use_vllm=False`."
        )
