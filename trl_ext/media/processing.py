"""A wrapper around a model's processor, with the operations that training needs."""

from functools import cached_property
from typing import Any

import numpy as np

from trl_ext.media.decoding import MediaError, library
from trl_ext.media.intake import from_image, from_samples
from trl_ext.media.item import KINDS, MediaItem

# In seconds. Qwen2-Audio mistakes a clip of one token for an older input format, and shifts the other tokens.
SHORTEST_CLIP = 0.1
MAX_CACHED_EXPANSIONS = 4096


class MediaProcessor:
    def __init__(self, processor: Any, kinds: tuple[str, ...]) -> None:
        self.processor, self.kinds = processor, kinds
        self.tags: dict[str, str] = {kind: str(getattr(processor, f"{kind}_token")) for kind in kinds}  # in a template
        self.placeholders = tuple(token for kind in kinds for token in getattr(processor, f"{kind}_token_ids"))
        self._expansions: dict[tuple[str, tuple[int, int]], tuple[str, int]] = {}

    @classmethod
    def of(cls, processing_class: Any) -> "MediaProcessor | None":
        """`None` for a tokenizer, and for a processor whose media have no placeholder tokens."""
        parts = {"image": getattr(processing_class, "image_processor", None), "audio": _audio_part(processing_class)}
        kinds = tuple(kind for kind in KINDS if parts[kind] and getattr(processing_class, f"{kind}_token", None))
        return cls(processing_class, kinds) if kinds else None

    def expand(self, item: MediaItem) -> tuple[str, int]:
        """The text that replaces an item's tag, and its number of placeholders. Only the item's shape matters."""
        key = item.kind, item.shape
        if key not in self._expansions:
            self._check_length(item)
            try:
                output = self._run([[item]], return_text_replacement_offsets=True)
                text = output["text_replacement_offsets"][0][0]["replacement"]
            except (ValueError, KeyError, IndexError, ZeroDivisionError) as error:
                raise MediaError(f"is refused by the model's processor: {error}") from None
            if len(self._expansions) == MAX_CACHED_EXPANSIONS:
                self._expansions.clear()
            self._expansions[key] = text, int(np.isin(output["input_ids"][0], self.placeholders).sum())
        return self._expansions[key]

    def features(self, rows: list[list[MediaItem]]) -> tuple[dict[str, Any], dict[str, dict[int, int]]]:
        """The model's media inputs for these rows, and for each `*token_type_ids` input a map from token id to type."""
        output = dict(self._run([row for row in rows if row], padding=True))
        tokens = output.pop("input_ids").flatten().tolist()
        output.pop("attention_mask", None)
        marks = {name: output.pop(name).flatten().tolist() for name in list(output) if name.endswith("token_type_ids")}
        return output, {
            name: {token: value for token, value in zip(tokens, values, strict=True) if value}
            for name, values in marks.items()
        }

    def load(self, item: MediaItem) -> Any:
        return item.load(self.rate)

    @property
    def rate(self) -> int | None:
        return getattr(_audio_part(self.processor), "sampling_rate", None)

    @cached_property
    def probes(self) -> dict[str, MediaItem]:
        """A random item of each kind, for the self-check. The image is narrow, so that a tiling processor makes few."""
        generator, probes = np.random.default_rng(0), {}
        if "image" in self.kinds:
            pixels = generator.integers(0, 256, (56, 224, 3), dtype=np.uint8)
            probes["image"] = from_image(library("PIL.Image").fromarray(pixels))
        if self.rate and "audio" in self.kinds:
            probes["audio"] = from_samples(generator.uniform(-0.5, 0.5, self.rate // 2), self.rate)
        return probes

    def tokens_of(self, item: MediaItem) -> list[int]:
        return self.processor.tokenizer.encode(self.expand(item)[0], add_special_tokens=False)

    def identity(self) -> str:
        """Its settings, on which tokens and scores depend."""
        return self.processor.to_json_string()

    def _check_length(self, item: MediaItem) -> None:
        """Refuse a clip that is too short, or so long that the feature extractor would silently truncate it."""
        if item.kind == "audio":
            seconds, longest = (
                item.shape[0] / item.shape[1],
                getattr(_audio_part(self.processor), "chunk_length", 0),
            )
            if seconds < SHORTEST_CLIP:
                raise MediaError(f"lasts {seconds:.2g} s, and must last at least {SHORTEST_CLIP} s")
            if longest and seconds > longest:
                raise MediaError(f"lasts {seconds:.1f} s, and the model hears {longest} s at most; cut it")

    def _run(self, rows: list[list[MediaItem]], **options: Any) -> Any:
        inputs: dict[str, Any] = {"text": [" ".join(self.tags[item.kind] for item in row) for row in rows]}
        images = [[self.load(item) for item in row if item.kind == "image"] for row in rows]
        if any(images):
            inputs["images"] = images
        clips = [self.load(item) for row in rows for item in row if item.kind == "audio"]
        if clips:
            inputs |= {"audio": clips, "sampling_rate": self.rate}
        return self.processor(**inputs, **options, add_special_tokens=False, return_tensors="pt")


def tokenizer_of(processing_class: Any) -> Any:
    return processing_class if hasattr(processing_class, "get_vocab") else processing_class.tokenizer


def _audio_part(processor: Any) -> Any:
    return getattr(processor, "audio_processor", None) or getattr(processor, "feature_extractor", None)
