"""The data card."""

import re
from pathlib import Path
from typing import Any

import yaml

from trl_ext.runs.files import read_lines
from trl_ext.synthesis.config import SynthConfig
from trl_ext.synthesis.export import ROWS


def stage_table(record: dict[str, Any]) -> list[list[str]]:
    table = [["Stage", "Kept", "Dropped"]]
    for stage in record["stages"]:
        reasons = "; ".join(f"{count:,}: {reason}" for reason, count in stage["dropped"].items())
        table.append([stage["name"], f"{stage['kept']:,}", reasons])
    return table


def data_card(folder: Path, config: SynthConfig, record: dict[str, Any]) -> str:
    parts: dict[str, list[dict[str, str]]] = {}
    for name in record["files"]:
        parts.setdefault(name.partition("/")[0], []).append({"split": Path(name).stem, "path": name})
    configs = [{"config_name": name, "data_files": files} for name, files in parts.items()]
    sources = {(row["dataset"], row["licence"]) for row in read_lines(folder / ROWS) if "dataset" in row}
    teacher = Path(config.teacher).name if Path(config.teacher).expanduser().exists() else config.teacher
    levels = ", ".join(f"{count:,} {level}" for level, count in record["levels"].items())
    sections = [
        f"---\n{yaml.safe_dump({'tags': ['synthetic', 'trl-ext'], 'configs': configs})}---",
        "# Synthetic training data",
        f"These rows are model-written, by {_escaped(teacher)}. No person has checked them.",
        f"The task: {_escaped(config.task)}",
        *record["warnings"],
        _table([["File", "Rows"], *([name, f"{count:,}"] for name, count in record["files"].items())]),
        "## Stages",
        _table(stage_table(record)),
        f"{record['unreadable_replies']:,} of {record['calls']:,} replies could not be read.",
        f"For the student: {levels}." if levels else "",
        _table([["Source", "Licence"], *map(list, sorted(sources))]) if sources else "",
        "\n".join(f"- {_escaped(note)}" for note in record["notes"]),
    ]
    return "\n\n".join(filter(None, sections)) + "\n"


def _table(rows: list[list[str]]) -> str:
    header, *body = (f"| {' | '.join(map(_escaped, row))} |" for row in rows)
    return "\n".join([header, "|---" * len(rows[0]) + "|", *body])


def _escaped(text: str) -> str:
    """Escape `text` into one line that Markdown shows literally."""
    return re.sub(r"[\\`*\[\]<>|!&]", r"\\\g<0>", " ".join(text.split()))
