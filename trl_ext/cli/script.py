"""The command line of a training script."""

import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers import TrainingArguments
from trl import ModelConfig

from trl_ext.cli.exits import clean_exit
from trl_ext.cli.flags import Option, options_of, parse
from trl_ext.methods import METHODS
from trl_ext.options import Help
from trl_ext.trainers.config import BaseConfig
from trl_ext.trainers.data_arguments import DataArguments
from trl_ext.trainers.run_config import RunConfig
from trl_ext.trainers.settings import Config, configure, trainer_class


@contextmanager
def command_line(
    config_class: type[Config], argv: list[str] | None = None, prog: str | None = None
) -> Iterator[tuple[DataArguments, Config, ModelConfig]]:
    """Parse a script's flags into data arguments, a config and TRL's `ModelConfig`.

    The model's loading options are put into `config.model_init_kwargs`. Inside the block, wrong input ends the
    program with its message and status 2.
    """
    with clean_exit():
        argv = sys.argv[1:] if argv is None else argv
        yield configure(config_class, training_flags(config_class, argv, prog or Path(sys.argv[0]).name))


def training_flags(
    config_class: type[RunConfig], argv: list[str], prog: str, **more_groups: dict[str, Option]
) -> dict[str, Any]:
    """Parse the options of a config, its data and its model. `more_groups` are further sections of options."""
    summary = (inspect.getdoc(config_class) or "").partition("\n")[0]
    method = next((name for name, entry in METHODS.items() if f"{entry.stem}Config" == config_class.__name__), None)
    return parse(training_groups(config_class) | more_groups, argv, prog, summary, method)


def shared_options(methods: list[str]) -> dict[str, Option]:
    """The training options that any of these methods has."""
    groups = [group for method in methods for group in training_groups(trainer_class(method).config_class).values()]
    return {name: option for group in groups for name, option in group.items()}


def training_groups(config_class: type) -> dict[str, dict[str, Option]]:
    """The sections of the help: the method's own options first, the most specific class at the top."""
    data, training, model = (options_of(cls) for cls in (DataArguments, config_class, ModelConfig))

    def declared_in(classes: list[type]) -> dict[str, Option]:
        return {
            name: remaining.pop(name) for cls in classes for name in inspect.get_annotations(cls) if name in remaining
        }

    idle = {name: item for name, item in training.items() if Help.of(item.field).is_idle}
    remaining = {name: item for name, item in training.items() if name not in idle}
    own = [cls for cls in config_class.__mro__ if cls not in BaseConfig.__mro__]
    return {
        "method": declared_in(own),
        "data": data,
        "model": model,
        "training": declared_in([BaseConfig, RunConfig, TrainingArguments]),
        "compatibility": idle,
    }
