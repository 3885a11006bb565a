"""`trl-ext plan MODEL`."""

from dataclasses import asdict, dataclass
from pathlib import Path

from trl_ext.automation.planning import PlanConfig, plan
from trl_ext.cli.flags import leading, options_of, parse
from trl_ext.cli.output import Printing, logs_to_stderr, show
from trl_ext.errors import InputError
from trl_ext.options import option, take
from trl_ext.runs.files import write_whole

SUMMARY = "Write the settings that fit a model into the memory at hand, as YAML for `--config`."


@dataclass
class Options(Printing):
    output: str | None = option(None, "A new file to write it to, besides printing it.")


def main(argv: list[str]) -> None:
    model, flags = leading(argv, "the model", "trl-ext plan MODEL")
    given = parse({"options": options_of(PlanConfig) | options_of(Options)}, flags, "trl-ext plan MODEL", SUMMARY)
    options = Options(**take(Options, given))
    path = Path(options.output).expanduser() if options.output else None
    if path and path.exists():
        raise InputError(f"{path} exists, and may hold your edits. Choose another `--output`.")
    with logs_to_stderr():
        planned = plan(model, PlanConfig(**take(PlanConfig, given)))
    text = planned.to_yaml(options.output or "plan.yaml")
    if path:
        write_whole(path, text)
    show(asdict(planned), options.json, text.rstrip())
