"""`trl-ext report RUN`."""

from dataclasses import dataclass
from pathlib import Path

from trl_ext.cli.flags import leading, options_of, parse
from trl_ext.cli.output import Printing, show
from trl_ext.errors import InputError
from trl_ext.options import option, refuse_idle
from trl_ext.runs.files import write_whole

SUMMARY = "Write one HTML page on a run, an evaluation or a comparison, and say what looks wrong."


@dataclass
class Options(Printing):
    output: str | None = option(None, "The file to write. None puts it into the run's folder.")
    title: str | None = option(None, "The heading. None takes the one given to `eval`, or the run's name.")
    bug: bool = option(False, "Write a Markdown bug report instead, without secrets. Nothing is sent.")
    overwrite: bool = option(False, "Replace the file that `--output` names.")


def main(argv: list[str]) -> None:
    if argv[:1] == ["--bug"]:  # `report --bug RUN` is the usual spelling
        argv = [*argv[1:], "--bug"]
    name, flags = leading(argv, "the run's folder", "trl-ext report RUN")
    options = Options(**parse({"options": options_of(Options)}, flags, "trl-ext report RUN", SUMMARY))
    folder, output = Path(name).expanduser(), Path(options.output).expanduser() if options.output else None
    if output and output.exists() and not options.overwrite:
        raise InputError(f"{output} exists. Give another `--output`, or `--overwrite`.")
    refuse_idle(options, options.bug, "has no use with `bug`", "title")
    if options.bug:
        from trl_ext.automation.bug_report import bug_report

        path = output or folder / "bug_report.md"
        write_whole(path, bug_report(folder))
        show({"output": path}, options.json, f"Wrote {path}. Read it before you pass it on.")
    else:
        from trl_ext.evaluation.report import write_report

        path, warnings = write_report(folder, output, options.title)
        show({"output": path, "warnings": warnings}, options.json, "\n".join([*warnings, f"Wrote {path}."]))
