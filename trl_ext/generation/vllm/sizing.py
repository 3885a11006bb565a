"""How large a colocated engine must be. vLLM's own limits are a server's, and do not fit beside a trainer."""

import math
from dataclasses import dataclass
from typing import Any

from trl_ext.engine.limits import longest_shared_row

FIT_TO_MEMORY = -1  # as `max_model_len`: the model's context, or as much of it as the cache can hold
LENGTH_STEP = 4096  # rounding up leaves room for longer prompts that are given to `evaluate` later
MAX_SEQUENCES = 512  # vLLM sets aside several float32 copies of the logits for each
MAX_BATCHED_TOKENS = 4096  # vLLM sets aside a forward pass's activations for each


@dataclass(frozen=True)
class Demand:
    """The most that one process asks for at a time.

    Args:
        length: Tokens in a prompt and its completion. None if the prompts are not known in advance.
        context: The run's limit on that, if there is one.
    """

    sequences: int
    length: int | None = None
    context: int | None = None


def engine_limits(demand: Demand, config: Any, max_model_length: int | None) -> dict[str, Any]:
    """Arguments for `vllm.LLM`. It refuses to start unless its cache holds one sequence of `max_model_len`."""
    length = max_model_length or _length(demand, config.get_text_config(decoder=True))
    sequences = min(demand.sequences, MAX_SEQUENCES)
    return {
        "max_model_len": length or FIT_TO_MEMORY,
        "max_num_seqs": sequences,
        "max_num_batched_tokens": min(MAX_BATCHED_TOKENS, sequences * (length or MAX_BATCHED_TOKENS)),
    }


def _length(demand: Demand, config: Any) -> int | None:
    """The `max_model_len` that the demand needs, or `None` to let vLLM choose."""
    if not demand.length:
        return None
    length = math.ceil(demand.length / LENGTH_STEP) * LENGTH_STEP
    length = min(length, demand.context or length)
    # vLLM refuses a length beyond the model's context. With one beyond LongRoPE's original context, it would give short
    # sequences the frequencies of long ones, which the trainer does not.
    bound = longest_shared_row(config) or getattr(config, "max_position_embeddings", None)
    return None if bound and length > bound else length
