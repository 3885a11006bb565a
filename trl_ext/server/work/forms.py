"""A job's options, as the page needs them to draw a form."""

import enum
import re
import typing
from dataclasses import MISSING
from typing import Any

from trl_ext.cli.flags import Option
from trl_ext.methods import METHODS, method_named
from trl_ext.options import Help
from trl_ext.server.work.kinds import KINDS, MODEL_AND_DATA, Kind
from trl_ext.server.work.policy import DATA, MODELS, REWARDS, SAFE_REWARDS, URLS, is_offered

TAKES = {
    "documents": {"documents"},
    "images": {"images"},
    "template": {"chat_template_path"},
    "model": MODELS,
    "data": DATA,
    "reward": REWARDS,
    "endpoint": URLS,
    "benchmark": {"tasks"},
}
# In place of a command's help that offers what the server forbids, or lacks the word that people look for.
HELP = {
    "model": "A job's model, one on the server, or owner/name on the Hub.",
    "model_name_or_path": "A job's model, one on the server, or owner/name on the Hub.",
    "dataset_name": "An upload, a job's rows, or owner/name on the Hub.",
    "reward_funcs": "Built-in rewards or reward models. They add up.",
    "methods": "Each is trained on the same split.",
    "documents": "PDF, Markdown, text, HTML or docx files.",
    "stages": "In order: names, or {name: options}. None takes all that apply.",
    "chat_template_path": "A .jinja file, or a model whose template to use.",
    "use_peft": "Train a LoRA adapter instead of all weights. It needs far less memory.",
    "tasks": "Standard benchmarks. Any of lm-eval's tasks can be typed by its name.",
    "task_limit": "Measure only the first documents of each benchmark.",
    **dict.fromkeys(URLS, "One of the APIs that this server may call."),
}
NOT_TRLS_DEFAULT = {"lora_dropout": 0.0, "dtype": None}  # as `trainers.settings.configure` has them
USUAL_TASKS = ["arc_easy", "arc_challenge", "hellaswag", "winogrande", "piqa", "mmlu", "truthfulqa_mc2", "gsm8k"]
UNLIKE_METHODS = ["sft", "dpo", "grpo"]  # what these share stands for a comparison whose methods are still open


def form(kind: str, method: str) -> list[dict[str, Any]]:
    spec = KINDS[kind]
    chosen = [method_named(name) for name in (filter(None, method.split(",")) if kind == "compare" else [method])]
    by_method = {name: spec.options([name]) for name in chosen or UNLIKE_METHODS}
    options = {name: option for own in by_method.values() for name, option in own.items() if is_offered(name, option)}
    sections = {name: title for title, group in spec.groups(list(by_method)).items() for name in group}
    described = []
    for name in dict.fromkeys([*spec.first, *options]):
        defaults = {method: _default(name, own[name], spec) for method, own in by_method.items() if name in own}
        is_shared = len(defaults) == len(by_method)
        if name in options and name not in spec.fixed and (chosen or is_shared):
            entry = _describe(name, options[name], spec) | {"section": sections.get(name, "options")}
            if not is_shared or any(value != entry["default"] for value in defaults.values()):
                entry |= {"default": None, "defaults": defaults if chosen else {}}
            described.append(entry)
    return described


def _describe(name: str, option: Option, spec: Kind) -> dict[str, Any]:
    return {
        "name": name,
        "type": _type_of(option),
        "help": spec.help.get(name) or HELP.get(name) or option.field.metadata.get("help", ""),
        "default": _default(name, option, spec),
        "required": option.default is MISSING or (name in MODEL_AND_DATA and not spec.has_subject),
        "first": name in spec.first,
        "takes": next((what for what, option_names in TAKES.items() if name in option_names), None),
        "choices": _choices(name, option),
    }


def _default(name: str, option: Option, spec: Kind) -> Any:
    if name in NOT_TRLS_DEFAULT and not spec.has_subject:
        return NOT_TRLS_DEFAULT[name]
    return None if option.default is MISSING else spec.defaults.get(name, option.default)


def _type_of(option: Option) -> str:
    if option.takes_json and option.field.name != "columns":
        return "json"
    return (typing.get_origin(option.kind) or option.kind).__name__


def _choices(name: str, option: Option) -> list[str]:
    if name in REWARDS:
        return SAFE_REWARDS
    if name == "tasks":
        return USUAL_TASKS
    if name == "methods":
        return [method for method in METHODS if method != "reward"]
    if enums := [member for member in option.members if isinstance(member, enum.EnumMeta)]:
        return [str(member.value) for member in typing.cast(Any, enums[0])]
    help = Help.of(option.field)
    listed = re.match(r"[Oo]ne of (\w+(?:, \w+)+)(?:\.|$)", help.check[1] if help.check else help)
    return listed[1].split(", ") if listed else []
