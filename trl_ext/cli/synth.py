"""`trl-ext synth CONFIG.yaml`."""

from dataclasses import dataclass
from typing import Any

from trl_ext.cli.flags import Option, options_of, parse
from trl_ext.cli.output import Printing, columns, logs_to_stderr, show
from trl_ext.errors import InputError
from trl_ext.options import option, take
from trl_ext.synthesis import SynthConfig, estimate, synthesize
from trl_ext.synthesis.card import stage_table

SUMMARY = "Make training data from documents, images, Hub data or a task's description."
HOW_TO_CONTINUE = "Run this again with a larger `--token_budget` to go on. No saved call is paid for twice."


@dataclass
class Options(Printing):
    dry_run: bool = option(False, "Only read the sources, and say how many calls it would take.")


def groups() -> dict[str, dict[str, Option]]:
    return {"synthesis": options_of(SynthConfig), "options": options_of(Options)}


def main(argv: list[str]) -> None:
    flags = ["--config", *argv] if argv and not argv[0].startswith("-") else argv
    given = parse(groups(), flags, "trl-ext synth [CONFIG.yaml]", SUMMARY)
    config, options = SynthConfig(**take(SynthConfig, given)), Options(**take(Options, given))
    with logs_to_stderr():
        result = estimate(config) if options.dry_run else synthesize(config)
    show(result, options.json, _estimate_text(result) if options.dry_run else _result_text(result, config))
    if options.dry_run or result["kept"]:
        return
    if result["status"] == "stopped":
        raise InputError(f"The token budget ran out before any row was made. {HOW_TO_CONTINUE}")
    raise InputError(f"Every row was dropped. Read them in {config.output_dir}/dropped.jsonl.")


def _estimate_text(result: dict[str, Any]) -> str:
    table = [["Stage", "Calls"], *([stage["name"], f"{stage['calls']:,}"] for stage in result["stages"])]
    totals = f"At most {result['calls']:,} calls and {result['output_tokens']:,} output tokens, besides retries."
    return f"{columns(table)}\n\n{totals}"


def _result_text(result: dict[str, Any], config: SynthConfig) -> str:
    tokens = result["input_tokens"] + result["output_tokens"]
    lines = [
        columns(stage_table(result)),
        "",
        f"{result['calls']:,} calls ({result['reused_calls']:,} reused) and {tokens:,} tokens.",
        *(f"Wrote {count:,} to {config.output_dir}/{name}." for name, count in result["files"].items()),
    ]
    if result["status"] == "stopped" and result["kept"]:
        lines += [*result["warnings"], HOW_TO_CONTINUE]
    return "\n".join(lines)
