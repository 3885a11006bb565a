"""Generation with vLLM: through a server, or in the training process."""

from pathlib import Path
from typing import Any

from trl_ext.generation.interface import Generator, Sampling
from trl_ext.generation.vllm.colocate import ColocatedGenerator
from trl_ext.generation.vllm.export import check_model
from trl_ext.generation.vllm.media import MediaRequests
from trl_ext.generation.vllm.options import VLLMOptions
from trl_ext.generation.vllm.server import ServerGenerator
from trl_ext.generation.vllm.sizing import Demand
from trl_ext.media.processing import MediaProcessor
from trl_ext.runtime import Runtime

__all__ = ["Demand", "open_vllm"]


def open_vllm(
    options: VLLMOptions,
    runtime: Runtime,
    model: Any,
    tokenizer: Any,
    sampling: Sampling,
    needs_logps: bool,
    demand: Demand,
    media: MediaProcessor | None = None,
    *,
    output_dir: str,
    seed: int,
) -> Generator:
    """All processes call this together. Completions have empty `logps` where vLLM cannot give the right ones."""
    check_model(model)
    requests = MediaRequests(media) if media else None
    weights_dir = Path(options.vllm_weights_dir or output_dir).expanduser().resolve()
    if options.vllm_mode == "server":
        return ServerGenerator(options, runtime, model, tokenizer, sampling, needs_logps, requests, weights_dir)
    return ColocatedGenerator(
        options, runtime, model, tokenizer, sampling, needs_logps, requests, demand, weights_dir, seed
    )
