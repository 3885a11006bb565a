"""A job's options, as the page needs them to draw a form."""

import typing
from dataclasses import MISSING
from typing import Any

from trl_ext.cli.flags import Option
from trl_ext.methods import method_named
from trl_ext.server.work.kinds import KINDS, MODEL_AND_DATA
from trl_ext.server.work.policy import DATA, MODELS, REWARDS, URLS, is_offered

TAKES = {"model": MODELS, "data": DATA, "reward": REWARDS, "endpoint": URLS}


def form(kind: str, method: str) -> list[dict[str, Any]]:
    spec = KINDS[kind]
    options = {
        name: option for name, option in spec.options([method_named(method)]).items() if is_offered(name, option)
    }
    names = [name for name in dict.fromkeys([*spec.first, *options]) if name in options and name not in spec.fixed]
    return [
        {
            "name": name,
            "type": _type_of(options[name]),
            "help": options[name].field.metadata.get("help", ""),
            "default": None if options[name].default is MISSING else spec.defaults.get(name, options[name].default),
            "required": options[name].default is MISSING or name in MODEL_AND_DATA,
            "first": name in spec.first,
            "takes": next((what for what, option_names in TAKES.items() if name in option_names), None),
        }
        for name in names
    ]


def _type_of(option: Option) -> str:
    if option.takes_json and option.field.name != "columns":
        return "json"
    return (typing.get_origin(option.kind) or option.kind).__name__
