"""Hand a pack's images and clips to the model, which runs its own encoder and puts the result at the placeholders."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from trl_ext.engine.attention.spans import to_device
from trl_ext.engine.tree import Tree
from trl_ext.media.item import MediaItem
from trl_ext.sequences import Attachment, TokenSequence

if TYPE_CHECKING:  # importing it would make the engine need xxhash
    from trl_ext.media.processing import MediaProcessor


@dataclass
class MediaInputs:
    model: Any
    processor: "MediaProcessor"
    device: torch.device

    def for_rows(self, media: list[tuple[Attachment, ...]], input_ids: Tensor) -> dict[str, Any]:
        """Keywords for a plain forward pass, beside the ids and the mask."""
        features, marks = self.processor.features([[it.item for it in row] for row in media])
        tokens = input_ids.cpu().numpy()
        return self._placed(features) | {
            name: to_device(_marked(tokens, it), self.device) for name, it in marks.items()
        }

    def for_tree(self, tree: Tree, tokens: np.ndarray, sequences: list[TokenSequence]) -> dict[str, Any]:
        """To the model a tree is one row, in which a media item stands once however many sequences share it."""
        by_node: dict[int, MediaItem] = {
            path[it.start]: it.item
            for path, sequence in zip(tree.paths, sequences, strict=True)
            for it in sequence.media_in(0, len(path))
        }
        if not by_node:
            return {}
        media = [by_node[node] for node in sorted(by_node)]
        features, marks = self.processor.features([media])
        inputs = self._placed(features)
        if "image_grid_thw" in features and "mm_token_type_ids" in marks:
            grids = dict(zip((it for it in media if it.kind == "image"), features["image_grid_thw"], strict=True))
            inputs |= self._grid_positions(tree, tokens, sequences, grids, marks["mm_token_type_ids"])
        return inputs

    def is_placeholder(self, tokens: np.ndarray) -> np.ndarray:
        return np.isin(tokens, self.processor.placeholders)

    def probe(self, kind: str) -> TokenSequence:
        """A sequence with noise of this kind, of which only the last token is scored."""
        item = self.processor.probes[kind]
        tokens = np.array([0, *self.processor.tokens_of(item), 0, 0])
        first, last = np.flatnonzero(self.is_placeholder(tokens))[[0, -1]].tolist()
        return TokenSequence.of(tokens, np.arange(len(tokens)) == len(tokens) - 1, (Attachment(first, last + 1, item),))

    def _grid_positions(
        self, tree: Tree, tokens: np.ndarray, sequences: list[TokenSequence], grids: dict[MediaItem, Tensor], marks: Any
    ) -> dict[str, Tensor]:
        """Qwen's models give each token three positions, which follow from its own row."""
        owner = next((module for module in self.model.modules() if hasattr(type(module), "get_rope_index")), None)
        if owner is None:
            return {}
        positions = torch.from_numpy(tree.positions).repeat(3, 1)
        for path, sequence in zip(tree.paths, sequences, strict=True):
            if own := [grids[it.item] for it in sequence.media_in(0, len(path))]:
                row, types = torch.from_numpy(tokens[None, path]), torch.from_numpy(_marked(tokens[None, path], marks))
                found, _ = owner.get_rope_index(row, mm_token_type_ids=types, image_grid_thw=torch.stack(own))
                positions[:, path] = found[:, 0]
        return {"position_ids": positions[:, None].to(self.device)}

    def _placed(self, features: dict[str, Tensor]) -> dict[str, Tensor]:
        dtype = self.model.dtype
        return {name: it.to(self.device, dtype if it.is_floating_point() else None) for name, it in features.items()}


def sharing_media(groups: list[list[int]], sequences: list[TokenSequence], most: int) -> list[list[int]]:
    """Join up to `most` groups that start with the same media item, so that its encoder runs once for them."""
    joined: list[list[int]] = []
    places: dict[bytes, list[int]] = {}
    for group in groups:
        first = sequences[group[0]]
        earlier = places.setdefault(first.identities(first.media[0].end).tobytes(), []) if first.media else []
        earlier.append(earlier[-1] if len(earlier) % most else len(joined))
        joined += [[]] * (earlier[-1] == len(joined))
        joined[earlier[-1]] = joined[earlier[-1]] + group
    return joined


def _marked(tokens: np.ndarray, values: dict[int, int]) -> np.ndarray:
    marks = np.zeros(tokens.shape, dtype=np.int64)
    for token, value in values.items():
        marks[tokens == token] = value
    return marks
