"""A vision language model loaded here, which answers one request at a time through its own processor."""

from functools import cached_property
from typing import Any

import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from trl_ext.generation.chat import Ask, Reply
from trl_ext.generation.local_model import DEFAULT_MAX_TOKENS, LocalModel, opening_of
from trl_ext.models import loading


class VisionModel(LocalModel):
    def __init__(self, name: str) -> None:
        super().__init__(name, precision="bfloat16", batch_size=1)

    @cached_property
    def model(self) -> Any:
        with loading.explaining("a vision model", self.name):
            model = AutoModelForImageTextToText.from_pretrained(self.home, dtype=self.precision, **self.load_options)
        return model.to(self.device).eval()

    @cached_property
    def processor(self) -> Any:
        with loading.explaining("a processor", self.name):
            return AutoProcessor.from_pretrained(self.home, **self.load_options)

    def reply(self, asks: list[Ask]) -> list[Reply]:
        return list(map(self._reply, asks))

    def _reply(self, ask: Ask) -> Reply:
        model, opening, limit = self.model, opening_of(ask), ask.max_tokens or DEFAULT_MAX_TOKENS
        messages = [*ask.messages, *[{"role": "assistant", "content": opening}] * bool(opening)]
        inputs = self.processor.apply_chat_template(
            [message | {"content": _parts(message["content"])} for message in messages],
            add_generation_prompt=not opening,
            continue_final_message=bool(opening),
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        ).to(model.device, model.dtype)
        sampling = {"do_sample": True, "temperature": ask.temperature} if ask.temperature else {"do_sample": False}
        with torch.random.fork_rng():
            torch.manual_seed(ask.seed or 0)
            tokens = model.generate(**inputs, **sampling, max_new_tokens=limit)[0]
        new = tokens[inputs["input_ids"].shape[1] :]
        text = opening + self.processor.decode(new, skip_special_tokens=True)
        return Reply(text, len(new) == limit, len(tokens) - len(new), len(new))


def _parts(content: Any) -> list[dict[str, Any]]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return [{"type": "image", "url": it["image_url"]["url"]} if "image_url" in it else it for it in content]
