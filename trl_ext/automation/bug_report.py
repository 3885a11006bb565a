"""A run's facts as Markdown, to read and pass on. No row of the data is in it, unless an error quotes one."""

import platform
import re
from collections import deque
from pathlib import Path

from trl_ext.errors import InputError
from trl_ext.redaction import redact, secrets_in_environment
from trl_ext.runs.files import read_lines, to_json
from trl_ext.runs.record import read_run

HOMES = re.compile(r"(?:/home|/Users|[A-Za-z]:\\+Users)[/\\]+[^/\\\s\"']+")


def bug_report(folder: Path) -> str:
    if not (run := read_run(folder)):
        raise InputError(f"{folder} has no run.json. Give the `output_dir` of a run that has begun.")
    facts = {name: run.get(name) for name in ("trainer", "model", "status", "step", "backend", "versions")}
    facts["system"] = f"{platform.platform()}, Python {platform.python_version()}"
    sections = {
        "Run": to_json(facts, indent=2),
        "Error": run.get("error") or "None was recorded.",
        "Last metrics": "\n".join(map(to_json, deque(read_lines(folder / "metrics.jsonl"), 5))),
        "Config": to_json({name: value for name, value in run["config"].items() if value is not None}, indent=2),
    }
    text = "# Bug report\n\n## What I did, and what I expected\n\n(Please fill in.)\n"
    for heading, body in sections.items():
        text += f"\n## {heading}\n\n" + "".join(f"    {line}\n" for line in body.splitlines())
    home = Path.home()
    if len(home.parts) > 1:  # a home of "/" would match every path
        text = re.sub(rf"{re.escape(str(home))}(?![\w.-])", "~", text)
    return redact(HOMES.sub("~", text), secrets_in_environment())
