"""How much of what training changed is left after rounding.

Rounding moves any model, trained or not, and often further than training did. So the base is rounded in the same
way, and the difference between the two rounded models is projected on the difference between the two exact ones.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import AutoConfig
from transformers.quantizers import AutoQuantizationConfig

from trl_ext.errors import InputError, logger
from trl_ext.models import loading, stored
from trl_ext.runs import merging
from trl_ext.runs.origin import base_of
from trl_ext.runs.probes import Probes

LEAST_CHANGE = 1e-4  # nats. Float32 arithmetic alone moves a log-probability by a tenth of this.
MOST = 0.5
WIDEST_MARGIN = 0.25
STUDENT_T = 2.2  # for 95%, with 12 conversations

Rounding = Callable[[Any], Tensor]  # rounds a model as the export was rounded, and scores it on the probes


@dataclass(frozen=True)
class Survival:
    """`share` is 1 if the rounded model keeps all of the change, 0 if none, and `None` if that cannot be told."""

    summary: str
    share: float | None = None
    margin: float | None = None
    change: float | None = None  # from the base to the trained model, as `Probes.distance` gives it

    @property
    def is_mostly_lost(self) -> bool:
        return self.share is not None and self.share < MOST


UNROUNDED = Survival("Nothing was rounded, so all that training changed is kept.", 1.0, 0.0)


def unmeasured(reason: str, change: float | None = None) -> Survival:
    return Survival(f"How much of training's change survived the rounding is not known: {reason}.", change=change)


def measure(source: Path, options: dict[str, Any], probes: Probes, rounded: Tensor, round_base: Rounding) -> Survival:
    """`rounded` holds the export's log-probabilities."""
    try:
        model = load_base(source, options, probes.vocabulary)
    except (InputError, OSError) as error:  # the export itself does not need the base
        logger.warning(str(error))
        return unmeasured("the model that the run began with cannot be loaded")
    if model is None:
        return unmeasured("no record says which model the run began with")
    base = probes.of_model(model)
    if (change := probes.distance(base)) < LEAST_CHANGE:
        return unmeasured("on the test conversations, training changed next to nothing", change)
    return compare(probes, rounded, base, round_base(model))


def compare(probes: Probes, rounded: Tensor, base: Tensor, rounded_base: Tensor) -> Survival:
    change = probes.distance(base)
    exact, kept = _amplitudes(probes.trained) - _amplitudes(base), _amplitudes(rounded) - _amplitudes(rounded_base)
    share, margin = _ratio((kept * exact).sum(1), exact.square().sum(1), probes.row_of_position)
    if math.isnan(share):
        return unmeasured("a model's log-probabilities are not finite", change)
    if margin > WIDEST_MARGIN and abs(share - MOST) < margin:
        return unmeasured("the change is too small to be told from the noise of rounding", change)
    return Survival(
        f"Of what training changed, {share:.0%} ± {margin:.0%} survived the rounding.", share, margin, change
    )


def _amplitudes(log_probs: Tensor) -> Tensor:
    """The roots of the probabilities. Near distributions are as far apart in these as in KL divergence, and a token
    that is never sampled cannot outweigh the rest, as it would in log-probabilities."""
    return (log_probs / 2).exp()


def _ratio(above: Tensor, below: Tensor, rows: Tensor) -> tuple[float, float]:
    """The ratio of two sums, and its margin. A conversation counts once, as its positions are not independent."""
    above, below = rows.bincount(above), rows.bincount(below)
    ratio = above.sum() / below.sum()
    error = (above - ratio * below).std() * len(below) ** 0.5 / below.sum()
    return ratio.item(), STUDENT_T * error.item()


def load_base(source: Path, options: dict[str, Any], vocabulary: int) -> Any:
    """The model as it was before the first step, as a plain one in float32. `None` if the run does not name it.

    If training began by rounding or quantising it, so does this, or that would count as a part of the change.
    """
    if (name := base_of(str(source))) is None:
        return None
    if stored.holds_adapter(Path(name)):
        base = merging.merged(merging.load_trained(Path(name), options))
    else:
        described = stored.read_base(source)
        dtype = described.get("rounded_to")
        if not stored.holds_adapter(source):
            dtype = AutoConfig.from_pretrained(source, **options).dtype
        quantization = described.get("quantization") and AutoQuantizationConfig.from_dict(described["quantization"])
        options = described.get("options", {}) | options | {"dtype": dtype, "quantization_config": quantization}
        base = loading.load_model(name, options)
        base = base.dequantize() if getattr(base, "is_quantized", False) else base
    if base.config.get_text_config(decoder=True).vocab_size != vocabulary:
        base.resize_token_embeddings(vocabulary)  # new rows are the mean of the old, as when training began
    return base.float().eval()
