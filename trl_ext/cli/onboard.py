"""`trl-ext onboard MODEL...`."""

import sys
from itertools import takewhile
from pathlib import Path
from typing import Any

from trl_ext.automation.onboarding import OnboardConfig, onboard
from trl_ext.cli.flags import options_of, parse
from trl_ext.cli.output import Printing, columns, show
from trl_ext.options import take

SUMMARY = "Load each model, train it for a few steps, save it and load it again. Exits with 1 if any fails."


def main(argv: list[str]) -> None:
    models = list(takewhile(lambda word: not word.startswith("-"), argv))
    groups = {"options": options_of(OnboardConfig) | options_of(Printing)}
    given = parse(groups, argv[len(models) :], "trl-ext onboard MODEL...", SUMMARY)
    config = OnboardConfig(**take(OnboardConfig, given))
    table = onboard(models, config)
    rows = [[model, entry["status"], _details(entry, Path(config.output_dir))] for model, entry in table.items()]
    show(table, given.get("json", False), columns([["Model", "Status", "Details"], *rows]))
    if any(entry["status"] == "failed" for entry in table.values()):
        sys.exit(1)


def _details(entry: dict[str, Any], folder: Path) -> str:
    if entry["status"] == "failed":
        cause = entry["error"].splitlines()[0][:120]
        return f"{entry['failure']}, at {entry['stage']}: {cause} See {folder / entry['log']}"
    notes = [*(f"Needs {remedy}." for remedy in entry["remedies"]), *entry["notes"]]
    if not entry["shares_prefixes"]:
        notes.append("It runs on padded rows.")
    return " ".join([str(folder / entry["config"]), *notes])
