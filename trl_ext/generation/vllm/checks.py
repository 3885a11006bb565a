"""Find out at start-up what a server is, and refuse one that cannot stand in for the model."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from trl_ext.errors import InputError
from trl_ext.generation.vllm.client import Client, Refusal
from trl_ext.generation.vllm.export import adapter_rank, check_device
from trl_ext.models.loading import has_adapter

# Config fields that must be equal on both sides. The weights are not compared, since the trainer sends its own.
ARCHITECTURE = (
    "model_type",
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "n_embd",
    "n_layer",
    "n_head",
    "num_experts",
    "num_local_experts",
    "num_experts_per_tok",
    "tie_word_embeddings",
    "hidden_act",
    "rms_norm_eps",
    "rope_parameters",
)
SERVE_THIS = "Serve the model that is being trained. If tokens were added to it, save it first and serve that folder."


@dataclass(frozen=True)
class Served:
    name: str  # what requests call the model
    source: str  # where the server first loaded it from
    max_length: int
    dtype: str
    logprobs_mode: str
    transfer_backend: str | None  # how it takes weights other than from a folder


def inspect_server(client: Client, model: Any, tokenizer: Any) -> Served:
    dev_mode = "Start vLLM with `VLLM_SERVER_DEV_MODE=1`, on a private address."
    config = _read(client, "/server_info?config_format=json", "vllm_config", dev_mode)
    _read(client, "/weight_info", "weight_version", "Use vLLM 0.32 or later.")
    card = next(card for card in client.call("/v1/models")["data"] if not card.get("parent"))
    settings = config["model_config"]
    served = Served(
        name=card["id"],
        source=card["root"],
        max_length=card["max_model_len"],
        dtype=settings["dtype"].removeprefix("torch."),
        logprobs_mode=settings["logprobs_mode"],
        transfer_backend=(config["weight_transfer_config"] or {}).get("backend"),
    )
    check_device(model, config["device_config"].get("device"))  # vLLM means to drop this field
    _check_model(served, settings, model)
    _check_tokenizer(client, served, tokenizer)
    if has_adapter(model):
        _check_lora(client, config["lora_config"], model)
    return served


def _read(client: Client, route: str, key: str, fix: str) -> Any:
    try:
        return client.call(route, is_done=lambda reply: isinstance(reply, dict) and key in reply)[key]
    except Refusal as refusal:
        if refusal.status != 404:
            raise
        raise InputError(f"The server at {client.url} lacks `{route.partition('?')[0]}`. {fix}") from None


def _check_model(served: Served, settings: dict[str, Any], model: Any) -> None:
    # No route gives the server's config, so it is read from where the server got it.
    try:
        config = AutoConfig.from_pretrained(served.source, revision=settings["revision"], trust_remote_code=False)
    except (OSError, ValueError):
        config = None
    if config is None:
        if Path(model.name_or_path).name not in (Path(served.source).name, Path(served.name).name):
            raise InputError(
                f"The vLLM server has `{served.source}`, which cannot be read from here to see if it is the same model "
                f"as `{model.name_or_path}`. If so, start the server with `--served-model-name {model.name_or_path}`."
            )
        return
    if getattr(config, "quantization_config", None):
        raise InputError(
            f"The vLLM server's `{served.source}` is quantised, and cannot take new weights. Serve an unquantised one."
        )
    ours = model.config.get_text_config().to_dict()
    theirs = config.get_text_config().to_dict() | settings["hf_overrides"]
    for key in ARCHITECTURE:
        if ours.get(key) != theirs.get(key):
            raise InputError(
                f"The vLLM server has another model: `{key}` is {theirs.get(key)!r} in its `{served.source}`, and "
                f"{ours.get(key)!r} here. {SERVE_THIS}"
            )


def _check_tokenizer(client: Client, served: Served, tokenizer: Any) -> None:
    """Only token ids are exchanged, so it is enough that every id decodes to the same text on both sides."""
    ids = sorted(tokenizer.get_vocab().values())
    try:
        theirs = client.call("/detokenize", {"model": served.name, "tokens": ids})["prompt"]
    except Refusal as refusal:
        raise InputError(f"The vLLM server cannot read this tokenizer's ids. {SERVE_THIS} {refusal}") from None
    if theirs.replace(" ", "") != tokenizer.decode(ids).replace(" ", ""):  # releases tidy spaces differently
        raise InputError(f"The vLLM server has another tokenizer than the trainer. {SERVE_THIS}")


def _check_lora(client: Client, lora: dict[str, Any] | None, model: Any) -> None:
    if not lora:
        raise InputError("The model has an adapter. Start the vLLM server with `--enable-lora`.")
    rank = adapter_rank(model)
    if rank > lora["max_lora_rank"]:
        raise InputError(
            f"The adapter has rank {rank}, and the vLLM server takes at most {lora['max_lora_rank']}. "
            "Start it with a higher `--max-lora-rank`."
        )
    if lora.get("target_modules"):
        raise InputError("The vLLM server would skip parts of the adapter. Start it without `--lora-target-modules`.")
    try:
        client.call("/v1/load_lora_adapter", {})  # where the route exists, it refuses this as incomplete
    except Refusal as refusal:
        if refusal.status == 404:
            raise InputError(
                "The vLLM server takes no new adapters. Start it with `VLLM_ALLOW_RUNTIME_LORA_UPDATING=1`."
            ) from None
