"""A local model for inference: it answers prompts and scores texts, and is not trained."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from trl_ext.data.encoding import PROMPT_FIELDS, Encoder, EncodingOptions
from trl_ext.data.examples import is_conversational
from trl_ext.data.layouts import Row
from trl_ext.data.media_rows import read_prompt
from trl_ext.data.problems import RowError
from trl_ext.engine import Engine
from trl_ext.errors import InputError
from trl_ext.generation.chat import Ask, ChatModel, Reply
from trl_ext.generation.interface import Prompt, Sampling, StopReason
from trl_ext.generation.local import LocalGenerator
from trl_ext.generation.reply_text import ReplyText
from trl_ext.generation.token_sampler import Watcher
from trl_ext.models import loading, outputs, stored, tokenizing
from trl_ext.models.devices import has_bf16
from trl_ext.runs import checkpoints, merging
from trl_ext.runs.export import find_model
from trl_ext.runs.folder import has_weights
from trl_ext.runtime import Runtime, best_device

DEFAULT_MAX_TOKENS = 512


@dataclass(frozen=True)
class Answer:
    text: str
    tokens: list[int]
    stop_reason: StopReason
    prompt_text: str


class LocalModel(ChatModel):
    """A language model that runs in this process. It is loaded on first use.

    Args:
        model: A name, or the folder of a model, an adapter or a run. One that is loaded already stays as it is.
        precision: `mixed` computes in bf16 on float32 weights, as training does. `bfloat16` halves their memory.
            Both are float32 on a device without bf16.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any = None,
        precision: str = "mixed",
        trust_remote_code: bool = False,
        batch_size: int = 32,
        device: torch.device | None = None,
    ) -> None:
        self._given, self._processing_class, self.batch_size = model, tokenizer, batch_size
        self._is_loaded = not isinstance(model, str | Path)
        self.name = model.name_or_path if self._is_loaded else str(model)
        self.device = model.device if self._is_loaded else device or best_device()
        self.precision = precision if has_bf16(self.device) else "float32"
        self.load_options = {"trust_remote_code": trust_remote_code}

    @cached_property
    def home(self) -> str:
        """The name or folder to load the weights from. For a run's folder, that may be one of its checkpoints."""
        folder = Path(self.name).expanduser()
        if not self._is_loaded and any((folder / name).exists() for name in ("run.json", checkpoints.SEAL)):
            return str(find_model(folder))
        return str(folder) if self.name and folder.is_dir() else self.name

    @cached_property
    def model(self) -> Any:
        if self._is_loaded:
            return self._given
        options = self.load_options | ({"dtype": "bfloat16"} if self.precision == "bfloat16" else {})
        home = Path(self.home)
        if merging.has_shards(home) and not has_weights(home):
            model = merging.load_trained(home, self.load_options)
        elif stored.holds_adapter(home) or (home / outputs.FILE).exists():
            model = merging.load_trained(home, options)
        else:
            model = loading.load_model(self.home, options)
        if not model.can_generate() or loading.is_classifier(model.config):
            raise InputError(f"`{self.name}` is a reward model, and this needs a language model.")
        return (model if getattr(model, "is_quantized", False) else model.to(self.device)).eval()

    @property
    def tokenizer(self) -> Any:
        return self.encoder.tokenizer

    @cached_property
    def encoder(self) -> Encoder:
        config, is_encoder_decoder = (
            self.model.config.get_text_config(decoder=True),
            self.model.config.is_encoder_decoder,
        )
        context = getattr(config, "max_position_embeddings", None)
        processing_class = self._processing_class or tokenizing.load_processing_class(
            tokenizing.tokenizer_home(self.home, self.model), self.load_options, self.model.config
        )
        return Encoder(
            tokenizing.with_one_template(processing_class),
            EncodingOptions(context, vocabulary=config.vocab_size, encoder_decoder=is_encoder_decoder),
        )

    @cached_property
    def generator(self) -> LocalGenerator:
        autocast = None if self.precision == "float32" else torch.bfloat16
        return LocalGenerator(self.tokenizer, Runtime(self.device), autocast, self.batch_size, self.encoder.media)

    @property
    def engine(self) -> Engine:
        return self.generator.engine_for(self.model)

    @cached_property
    def text(self) -> ReplyText:
        return ReplyText(self.tokenizer)

    def identity(self) -> Any:
        files = sorted(Path(self.home).glob("*.safetensors")) if Path(self.home).is_dir() else []
        return [
            self.name,
            self.precision,
            [[file.name, file.stat().st_size, file.stat().st_mtime_ns] for file in files],
        ]

    def prompt(self, row: Row, seed: int, max_new_tokens: int, opening: str = "") -> Prompt:
        """Encode a row's prompt, or raise `RowError`. `opening` is appended as the prefilled start of the reply."""
        (encoded,) = self.encoder.encode([{key: row[key] for key in PROMPT_FIELDS if key in row}])
        if isinstance(encoded, RowError):
            raise encoded
        tokens = (*encoded.sequences[0].tokens.tolist(), *self.tokenizer.encode(opening, add_special_tokens=False))
        room = (self.encoder.options.max_length or len(tokens) + max_new_tokens) - len(tokens)
        return Prompt(tokens, seed, max(1, min(max_new_tokens, room)), encoded.sequences[0].media)

    def stop_tokens(self, is_chat: bool) -> tuple[int, ...]:
        ends = [self.tokenizer.eos_token, self.encoder.chat.end_of_turn if is_chat else None]
        return tuple(
            {*loading.stop_tokens(self.model), *self.tokenizer.convert_tokens_to_ids(list(filter(None, ends)))}
        )

    def generate(
        self, prompts: list[Prompt], sampling: Sampling, is_chat: bool, watch: Watcher | None = None
    ) -> list[Answer]:
        sampling = replace(sampling, stop_tokens=self.stop_tokens(is_chat))
        with self.generator.serving(self.model, 0):
            completions = self.generator.generate(prompts, sampling, watch)
        prompt_texts = {tokens: self.tokenizer.decode(list(tokens)) for tokens in {prompt.tokens for prompt in prompts}}
        return [
            Answer(
                self.text.decode(completion.tokens, sampling.stop_tokens),
                completion.tokens,
                completion.stop_reason,
                prompt_texts[prompt.tokens],
            )
            for prompt, completion in zip(prompts, completions, strict=True)
        ]

    def sample(
        self, rows: list[Row], count: int, sampling: Sampling, max_new_tokens: int, seed: int
    ) -> list[list[Answer]]:
        """`count` answers to each row's `prompt`. They depend on `seed` and the prompt, not on the other rows."""
        # `hash` of integers is the same in every process. Another function would change the samples of every seed.
        prompts = [
            replace(prompt, seed=hash((seed, prompt.tokens, index, *_media_digests(prompt))) % 2**63)
            for prompt in (self.prompt(row, 0, max_new_tokens) for row in rows)
            for index in range(count)
        ]
        answers = self.generate(prompts, sampling, any(map(is_conversational, rows)))
        return [answers[start : start + count] for start in range(0, len(answers), count)]

    def reply(self, asks: list[Ask]) -> list[Reply]:
        replies: dict[int, Reply] = {}
        by_temperature: dict[float, dict[int, Prompt]] = {}
        for index, ask in enumerate(asks):
            try:
                limit = ask.max_tokens or DEFAULT_MAX_TOKENS
                prompt = self.prompt(read_prompt(ask.messages), ask.seed or 0, limit, _json_prefill(ask))
                by_temperature.setdefault(ask.temperature, {})[index] = prompt
            except RowError as error:
                replies[index] = Reply("", refusal=str(error))
        for temperature, prompts in by_temperature.items():
            answers = self.generate(list(prompts.values()), Sampling(temperature), is_chat=True)
            for (index, prompt), answer in zip(prompts.items(), answers, strict=True):
                text = _json_prefill(asks[index]) + answer.text
                replies[index] = Reply(text, answer.stop_reason == "length", len(prompt.tokens), len(answer.tokens))
        return [replies[index] for index in range(len(asks))]


def _media_digests(prompt: Prompt) -> list[int]:
    return [int(item.digest, 16) for *_, item in prompt.media]


def _json_prefill(ask: Ask) -> str:
    """The start of the JSON object that was asked for. A small model writes JSON far more often with this prefill."""
    return f'{{"{next(iter(ask.schema["properties"]))}":' if ask.schema else ""
