"""Generation with vLLM: through a server, or in the training process."""

from typing import Any

from trl_ext.generation.interface import Generator, Sampling
from trl_ext.generation.vllm.colocate import ColocatedGenerator
from trl_ext.generation.vllm.export import check_model
from trl_ext.generation.vllm.media import MediaRequests
from trl_ext.generation.vllm.server import ServerGenerator
from trl_ext.generation.vllm.sizing import Demand
from trl_ext.media.processing import MediaProcessor

__all__ = ["Demand", "open_vllm"]


def open_vllm(
    args: Any,
    model: Any,
    tokenizer: Any,
    sampling: Sampling,
    needs_logps: bool,
    demand: Demand,
    media: MediaProcessor | None = None,
) -> Generator:
    """All processes call this together. Completions have empty `logps` where vLLM cannot give the right ones."""
    check_model(model)
    requests = MediaRequests(media) if media else None
    if args.vllm_mode == "server":
        return ServerGenerator(args, model, tokenizer, sampling, needs_logps, requests)
    return ColocatedGenerator(args, model, tokenizer, sampling, needs_logps, requests, demand)
