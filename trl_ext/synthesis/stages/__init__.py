"""The stages by name, and the list of them that a config asks for."""

from dataclasses import fields
from typing import Any

from trl_ext.errors import InputError, did_you_mean
from trl_ext.functions import load_function, names_function
from trl_ext.options import check_options
from trl_ext.synthesis.config import SynthConfig
from trl_ext.synthesis.stages.base import Stage, UsersStage
from trl_ext.synthesis.stages.difficulty import Difficulty, Rewrite
from trl_ext.synthesis.stages.grounding import Ground
from trl_ext.synthesis.stages.repeats import Decontaminate, Deduplicate
from trl_ext.synthesis.stages.translation import Translate
from trl_ext.synthesis.stages.voting import Vote

STAGES: dict[str, type[Stage]] = {
    stage.__name__.lower(): stage
    for stage in (Deduplicate, Decontaminate, Vote, Ground, Difficulty, Rewrite, Translate)
}
CHECKS = ["deduplicate", "decontaminate", "vote", "ground", "difficulty"]


def usual_stages(config: SynthConfig) -> list[str]:
    """The default stages. The checks run again after `rewrite`, which costs no call for a row that did not change."""
    names = list(CHECKS)
    if config.student:
        names += ["rewrite", *CHECKS]
    if config.language:
        names += ["translate", "decontaminate"]
    return [name for name in names if not STAGES[name].needs or getattr(config, STAGES[name].needs or "")]


def stages_of(config: SynthConfig) -> list[Stage]:
    stages = list(map(_stage, usual_stages(config) if config.stages is None else config.stages))
    for stage in stages:
        if stage.needs and not getattr(config, stage.needs):
            raise InputError(f"The stage `{stage.name}` needs `{stage.needs}`.")
    names = [stage.name for stage in stages]
    for option, name in (("eval_file", "decontaminate"), ("student", "difficulty"), ("language", "translate")):
        if getattr(config, option) and name not in names:
            raise InputError(f"`{option}` has no use without `{name}` among the `stages`.")
    if "rewrite" in names and "difficulty" not in names[: names.index("rewrite")]:
        raise InputError("The stage `rewrite` needs `difficulty` before it.")
    if config.match and not any(stage.compares for stage in stages):
        raise InputError("`match` has no use without `vote` or `difficulty` among the `stages`.")
    return stages


def _stage(given: Any) -> Stage:
    if callable(given):
        return UsersStage(given)
    if isinstance(given, str) and names_function(given):
        return UsersStage(load_function(given))
    name, options = given, None
    if isinstance(given, dict) and len(given) == 1:
        ((name, options),) = given.items()
    options = options or {}
    if not isinstance(name, str) or not isinstance(options, dict):
        raise InputError(f"Write a stage as `vote`, or as `vote: {{votes: 8}}`, and not as {given!r}.")
    if name not in STAGES:
        raise InputError(f"There is no stage `{name}`.{did_you_mean(name, STAGES)} There are: {', '.join(STAGES)}.")
    known = {item.name: type(getattr(STAGES[name](), item.name)) for item in fields(STAGES[name])}
    for key, value in options.items():
        if key not in known:
            raise InputError(f"The stage `{name}` has no option `{key}`. It has: {', '.join(known) or 'none'}.")
        if type(value) is not known[key] and (type(value), known[key]) != (int, float):
            raise InputError(f"`{key}` of the stage `{name}` must be of type {known[key].__name__}, not {value!r}.")
    stage = STAGES[name](**options)
    check_options(stage)
    return stage
