"""From a request to a command line, or to the reason why not."""

import json
import typing
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from trl_ext.cli.flags import Option, parse
from trl_ext.errors import InputError, did_you_mean
from trl_ext.methods import method_named
from trl_ext.server.work.checks import Values
from trl_ext.server.work.kinds import KINDS
from trl_ext.server.work.policy import Policy, is_offered

LONGEST_WORD = 30_000


def admit(
    kind: str,
    method: str | None,
    config: Values,
    output: str,
    title: str,
    file_names: dict[str, str],
    endpoints: dict[str, str | None],
) -> Values:
    """The fields of the job that follow from its config, and which of its inputs are `models`."""
    if (kind == "train") != bool(method):
        raise InputError("A job of the kind `train` needs a `method`, and no other takes one.")
    spec, command = KINDS[kind], method_named(method) if method else kind
    named = config.get("methods", [])
    options = spec.options([command] if method else list(map(str, named if isinstance(named, list) else [named])))
    for name in config:
        if name not in options:
            raise InputError(f"There is no option `{name}`.{did_you_mean(name, options)}")
        if not is_offered(name, options[name]):
            raise InputError(f"`{name}` cannot be set through the server.")
    config = {name: _typed(name, value, options[name]) for name, value in config.items()}
    settings = spec.defaults | config | spec.fixed | {spec.output: output}
    # The policy sees the values as the command will read them.
    values, policy = parse({"options": options}, _flags(settings), command, ""), Policy(endpoints)
    added: Values = policy.check(values, options)
    if title and spec.title:
        added[spec.title] = title
    if "file_names" in options and (names := {path: file_names[path] for path in policy.inputs if path in file_names}):
        if not _is_valid_argument(json.dumps(names)):
            raise InputError(f"{len(names):,} uploads are too many for one job. Put them in a folder under inputs/.")
        added["file_names"] = names
    try:
        media = spec.check(command, values | added)
    except (TypeError, ValueError, ArithmeticError, RecursionError) as error:
        raise InputError(str(error)) from None
    subject = [settings.pop("model")] if spec.has_subject else []
    arguments = [command, *subject, *_flags(settings | added)]
    inputs = policy.inputs + _inputs_holding(media, policy.inputs)
    fields = {"method": method and command, "config": config, "arguments": arguments, "inputs": inputs}
    return fields | {"models": policy.models}


def _inputs_holding(media: set[str], known: list[str]) -> list[str]:
    """The uploads and jobs' outputs that contain these media files, unless they are among the `known` inputs."""
    root, holders = Path.cwd(), set()
    for path in (Path(name).resolve() for name in media):
        if path.is_relative_to(root / "uploads") or path.is_relative_to(root / "jobs"):
            holders.add("/".join(path.relative_to(root).parts[:3]))
    return sorted(holder for holder in holders if not any(Path(name).is_relative_to(holder) for name in known))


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


def _is_valid_argument(word: str) -> bool:
    is_utf8 = word == word.encode(errors="replace").decode()  # half of a surrogate pair is not
    return len(word) < LONGEST_WORD and "\0" not in word and is_utf8


def _flags(settings: Values) -> list[str]:
    flags = []
    for name, value in settings.items():
        items = value if type(value) is list else [value]
        words = [json.dumps(item) if isinstance(item, dict) else str(item) for item in items]
        if not all(map(_is_valid_argument, words)):
            raise InputError(f"`{name}` is too long, or holds what is no text.")
        if len(words) == 1 and words[0].startswith("-"):
            flags.append(f"--{name}={words[0]}")
        elif any(word.startswith("-") and not word[1:2].isdigit() for word in words):
            raise InputError(f"An item of `{name}` begins with a dash, and would pass for a flag.")
        else:
            flags += [f"--{name}", *words]
    return flags
