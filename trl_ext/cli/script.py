"""The command line of a training script."""

import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any, TypeVar

from transformers import TrainingArguments
from trl import ModelConfig

from trl_ext.cli.data_arguments import DataArguments
from trl_ext.cli.exits import clean_exit
from trl_ext.cli.flags import Option, options_of, parse
from trl_ext.errors import InputError
from trl_ext.methods import METHODS
from trl_ext.trainers.config import BaseConfig

Config = TypeVar("Config", bound=BaseConfig)


@contextmanager
def command_line(
    config_class: type[Config], argv: list[str] | None = None, prog: str | None = None
) -> Iterator[tuple[DataArguments, Config, ModelConfig]]:
    """Parse a script's flags into data arguments, a config and TRL's `ModelConfig`.

    The model's loading options are put into `config.model_init_kwargs`. Inside the block, wrong input ends the
    program with its message and status 2.
    """
    with clean_exit():
        data, training, model = (options_of(cls) for cls in (DataArguments, config_class, ModelConfig))
        groups = _group(config_class, training, data, model)
        summary = (inspect.getdoc(config_class) or "").partition("\n")[0]
        method = next((name for name, it in METHODS.items() if f"{it.stem}Config" == config_class.__name__), None)
        values = parse(groups, sys.argv[1:] if argv is None else argv, prog or Path(sys.argv[0]).name, summary, method)
        if not values.get("model_name_or_path"):
            raise InputError("`--model_name_or_path` is required.")
        for_adapter = [name for name in values if name.startswith("lora_") or name in ("use_dora", "use_rslora")]
        if for_adapter and not values.get("use_peft"):
            raise InputError(f"`--{for_adapter[0]}` needs `--use_peft`.")
        data_arguments, model_config = _build(DataArguments, values), _build(ModelConfig, values)
        config = _build(config_class, values)
        config.model_init_kwargs = {
            "revision": model_config.model_revision,
            "attn_implementation": model_config.attn_implementation,
            "dtype": model_config.dtype,
            **(config.model_init_kwargs or {}),
        }
        yield data_arguments, config, model_config


def _build(cls: type, values: dict[str, Any]) -> Any:
    try:
        return cls(**{item.name: values[item.name] for item in fields(cls) if item.name in values})
    except ValueError as error:
        raise InputError(str(error)) from error


def _group(
    config_class: type, training: dict[str, Option], data: dict[str, Option], model: dict[str, Option]
) -> dict[str, dict[str, Option]]:
    """The sections of the help: the method's own options first, the most specific class at the top."""

    def declared_in(classes: list[type]) -> dict[str, Option]:
        return {
            name: remaining.pop(name) for cls in classes for name in inspect.get_annotations(cls) if name in remaining
        }

    idle = {name: item for name, item in training.items() if {"refused", "needless"} & item.field.metadata.keys()}
    remaining = {name: item for name, item in training.items() if name not in idle}
    own = [cls for cls in config_class.__mro__ if issubclass(cls, BaseConfig) and cls is not BaseConfig]
    return {
        "method": declared_in(own),
        "data": data,
        "model": model,
        "training": declared_in([BaseConfig, TrainingArguments]),
        "compatibility": idle,
    }
