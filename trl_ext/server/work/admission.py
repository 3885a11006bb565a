"""From a request to a command line, or to the reason why not."""

import json
import typing
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from trl_ext.cli.flags import Option, parse
from trl_ext.errors import InputError, did_you_mean
from trl_ext.methods import method_named
from trl_ext.server.work.kinds import KINDS, Values
from trl_ext.server.work.policy import Policy, is_offered

LONGEST_WORD = 30_000


def admit(kind: str, method: str | None, config: Values, output: str, endpoints: dict[str, str | None]) -> Values:
    """The fields of the job that follow from its config."""
    if (kind == "train") != bool(method):
        raise InputError("A job of the kind `train` needs a `method`, and no other takes one.")
    how, command = KINDS[kind], method_named(method) if method else kind
    named = config.get("methods", [])
    options = how.options([command] if method else list(map(str, named if isinstance(named, list) else [named])))
    for name in config:
        if name not in options:
            raise InputError(f"There is no option `{name}`.{did_you_mean(name, options)}")
        if not is_offered(name, options[name]):
            raise InputError(f"`{name}` cannot be set through the server.")
    config = {name: _typed(name, value, options[name]) for name, value in config.items()}
    settings = how.usual | config | how.fixed | {how.output: output}
    # The policy sees the values as the command will read them.
    values, policy = parse({"options": options}, _flags(settings), command, ""), Policy(endpoints)
    added = policy.check(values, options)
    try:
        media = how.check(command, values | added)
    except (TypeError, ValueError, ArithmeticError, RecursionError) as error:
        raise InputError(str(error)) from None
    subject = [settings.pop("model")] if how.has_subject else []
    arguments = [command, *subject, *_flags(settings | added)]
    inputs = policy.inputs + _holders_of(media, policy.inputs)
    return {"method": method and command, "config": config, "arguments": arguments, "inputs": inputs}


def _holders_of(media: set[str], known: list[str]) -> list[str]:
    """The uploads and the outputs of further jobs that these files are in."""
    root, holders = Path.cwd(), set()
    for path in (Path(name).resolve() for name in media):
        if path.is_relative_to(root / "uploads") or path.is_relative_to(root / "jobs"):
            holders.add("/".join(path.relative_to(root).parts[:3]))
    return sorted(holder for holder in holders if not any(Path(it).is_relative_to(holder) for it in known))


def _typed(name: str, value: Any, option: Option) -> Any:
    if value is None and option.allows(type(None)):
        return None
    is_list = typing.get_origin(option.kind) is list
    value = [value] if is_list and not isinstance(value, list) else value
    kind: Any = (list[dict | str] if is_list else dict | str) if option.takes_json else option.kind
    try:
        return TypeAdapter(kind, config=ConfigDict(allow_inf_nan=False)).validate_python(value)
    except ValidationError as error:
        raise InputError(f"`{name}`: {error.errors()[0]['msg']}.") from None


def _flags(settings: Values) -> list[str]:
    flags = []
    for name, value in settings.items():
        words = [
            json.dumps(it) if isinstance(it, dict) else str(it) for it in (value if type(value) is list else [value])
        ]
        if not all(
            len(it) < LONGEST_WORD and "\0" not in it and it == it.encode(errors="replace").decode() for it in words
        ):
            raise InputError(f"`{name}` is too long, or holds what is no text.")
        if len(words) == 1 and words[0].startswith("-"):
            flags.append(f"--{name}={words[0]}")
        elif any(word.startswith("-") and not word[1:2].isdigit() for word in words):
            raise InputError(f"An item of `{name}` begins with a dash, and would pass for a flag.")
        else:
            flags += [f"--{name}", *words]
    return flags
