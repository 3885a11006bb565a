"""What the self-check finds: how a model may be run."""

from dataclasses import dataclass

from trl_ext.engine.fusions import Fusion
from trl_ext.engine.tiles import LogitTransform


@dataclass(frozen=True)
class Path:
    """The defaults are the plain model on padded rows."""

    # What the model does to its head's output. None if that is more than a scale and a cap, so its logits are read.
    transform: LogitTransform | None = None
    uses_trees: bool = False
    keeps_attention_weights: bool = True  # which take memory by the square of the length
    images_look_ahead: bool = False  # an image's tokens see each other, as in Gemma 3
    fusions: tuple[Fusion, ...] = ()
