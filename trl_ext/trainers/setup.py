"""From a trainer's constructor arguments to a model and a tokenizer that agree with each other."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import AutoModelForSequenceClassification, set_seed

from trl_ext.errors import InputError
from trl_ext.media.processing import tokenizer_of
from trl_ext.models import loading, tokenizing, trainable
from trl_ext.runs import checkpoints
from trl_ext.trainers.config import BaseConfig


def load_policy(
    model: Any,
    args: BaseConfig,
    options: dict[str, Any],
    processing_class: Any,
    peft_config: Any,
    is_scalar: bool,
    is_hollow: bool,
) -> tuple[Any, Any]:
    set_seed(args.seed)
    if isinstance(model, str | Path):
        name, kind = str(model), AutoModelForSequenceClassification if is_scalar else None
        model = loading.load_model(name, options, kind, is_hollow=is_hollow)
        name = tokenizing.tokenizer_home(name, model)
    elif "quantization_config" in options or args.model_init_kwargs:
        given = "model_init_kwargs" if args.model_init_kwargs else "quantization_config"
        raise InputError(f"`{given}` cannot apply to a model that is already loaded. Pass its name instead.")
    else:
        name = model.name_or_path
    processing_class = processing_class_for(processing_class, name, model.config, args, options, is_scalar)
    new_tokens = _set_up_tokens(model, tokenizer := tokenizer_of(processing_class), args)
    if args.chat_template_path:
        processing_class.chat_template = tokenizer.chat_template
    if is_scalar:
        loading.set_up_scalar_model(model, tokenizer)
        peft_config = peft_config and replace(
            peft_config, task_type="SEQ_CLS"
        )  # or the head is neither trained nor saved
    if peft_config is not None:
        model = trainable.add_adapter(model, _with_stored_targets(peft_config, args), new_tokens)
        if options.get("revision") not in (None, "main"):
            model.active_peft_config.revision = options["revision"]
    if getattr(model, "is_quantized", False) and not loading.has_adapter(model):
        raise InputError("Quantised weights cannot be trained. Add an adapter, with `--use_peft` or `peft_config`.")
    _set_up_encoders(model, args)
    if args.ddp_find_unused_parameters is None and _leaves_weights_unused(model):
        args.ddp_find_unused_parameters = True
    trainable.check_adapters(model)
    trainable.keep_quantised_layers_differentiable(model)
    return model, processing_class


def _with_stored_targets(peft_config: Any, args: BaseConfig) -> Any:
    """A run that left its adapter's layers to the default goes on with those that the default gave it."""
    if getattr(peft_config, "target_modules", "") is not None:
        return peft_config
    named = args.resume_from_checkpoint
    found = [Path(named)] if isinstance(named, str) and Path(named).is_dir() else []
    for checkpoint in found + checkpoints.in_order(Path(args.output_dir)):
        file = checkpoint / "adapter_config.json"
        if (checkpoint / checkpoints.SEAL).exists():
            with suppress(OSError, ValueError):  # resuming names what is damaged
                return replace(peft_config, target_modules=json.loads(file.read_bytes())["target_modules"])
    return peft_config


def processing_class_for(
    given: Any, name: str, model_config: Any, args: BaseConfig, options: dict[str, Any], is_scalar: bool
) -> Any:
    if args.processor_init_kwargs and (given is not None or is_scalar):
        raise InputError("`processor_init_kwargs` applies to a processor that is loaded by name. Leave it out.")
    if is_scalar:
        return tokenizing.load_tokenizer(name, options) if given is None else tokenizer_of(given)
    if given is None:
        settings: Any = args.processor_init_kwargs  # a dict by now
        return tokenizing.load_processing_class(name, options, model_config, settings)
    return tokenizing.with_one_template(given)


def _set_up_encoders(model: Any, args: BaseConfig) -> None:
    encoders = loading.encoders_of(model)
    args.require("freeze_encoders", bool(encoders) or not args.freeze_encoders, "off for a model without any")
    for encoder in encoders if args.freeze_encoders else ():
        encoder.requires_grad_(False)


def _leaves_weights_unused(model: Any) -> bool:
    """Whether some weights may get no gradient, which DDP must be told.

    A pack of text uses no encoder, and LLaVA never uses its last layer. Sparse attention's indexer only chooses keys.
    """
    has_indexer = any(getattr(module, "indexer", None) is not None for module in model.modules())
    return has_indexer or loading.is_multimodal(model.config)


def _set_up_tokens(model: Any, tokenizer: Any, args: BaseConfig) -> list[int]:
    """Returns the ids of any tokens that were added."""

    def clone_template(path: str) -> list[int]:
        from trl import clone_chat_template

        return clone_chat_template(model, tokenizer, path)[2]

    new_tokens = set_up_tokenizer(tokenizer, args, clone_template)
    if args.added_tokens:
        loading.grow_embeddings(model, len(tokenizer))
    if tokenizer.eos_token_id is not None and model.can_generate():
        loading.add_stop_token(model, tokenizer.eos_token_id)
    return new_tokens


def set_up_tokenizer(tokenizer: Any, args: BaseConfig, clone_template: Callable[[str], list[int]]) -> list[int]:
    """Apply the template and token options. This and `clone_template` return the ids of any tokens that they add."""
    new_tokens = []
    if path := args.chat_template_path:
        try:
            if path.endswith((".jinja", ".j2")):
                tokenizer.chat_template = tokenizing.read_chat_template(path)
            elif template := tokenizing.template_of_trl(path):
                tokenizer.chat_template = tokenizing.read_chat_template(template)
            else:
                new_tokens = clone_template(path)
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot take a chat template from `chat_template_path`: {error}") from error
    if args.added_tokens:
        tokenizer.add_tokens(list(args.added_tokens))
        new_tokens = [*new_tokens, *tokenizer.convert_tokens_to_ids(list(args.added_tokens))]
    for name in ("eos_token", "pad_token"):
        if (token := getattr(args, name)) is not None:
            if token not in tokenizer.get_vocab():
                raise InputError(f"The `{name}` {token!r} is not in the tokenizer's vocabulary.")
            setattr(tokenizer, name, token)
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return new_tokens
