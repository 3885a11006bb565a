"""`trl-ext compare --methods dpo,simpo ...`."""

from typing import Any

from trl_ext.cli.flags import Option, options_of, parse, peek
from trl_ext.cli.output import Printing, columns, logs_to_stderr, show
from trl_ext.cli.script import shared_options
from trl_ext.errors import InputError
from trl_ext.evaluation.comparison import CompareConfig, Comparison
from trl_ext.evaluation.config import EvalConfig
from trl_ext.evaluation.ranking import ranking_table, verdict
from trl_ext.evaluation.report import settings_table, write_report
from trl_ext.methods import method_named
from trl_ext.options import take
from trl_ext.runs.files import write_whole

SUMMARY = "Train with several methods on one split, and rank them. A training flag goes to the methods that have it."
FOR_TRAINING_AND_EVALUATION = ("reward_funcs", "skip_bad_rows", "trust_remote_code")
NOT_OFFERED = ("seed", "resume_from_checkpoint", "push_to_hub", "eval_strategy", "eval_steps", "do_eval")


def groups(methods: list[str]) -> dict[str, dict[str, Option]]:
    own = {"comparison": options_of(CompareConfig) | options_of(Printing), "measures": options_of(EvalConfig)}
    taken = {*own["comparison"], *own["measures"], *NOT_OFFERED}
    names = [method_named(name) for words in methods for name in words.split(",") if name] or ["dpo"]
    return own | {"training": {name: option for name, option in shared_options(names).items() if name not in taken}}


def build(given: dict[str, Any]) -> Comparison:
    own = {*options_of(CompareConfig), *options_of(EvalConfig), "json"} - set(FOR_TRAINING_AND_EVALUATION)
    training = {name: value for name, value in given.items() if name not in own}
    return Comparison(CompareConfig(**take(CompareConfig, given)), EvalConfig(**take(EvalConfig, given)), training)


def _markdown(table: list[list[str]]) -> str:
    header, *rows = ([cell.replace("|", "\\|") for cell in row] for row in table)
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def main(argv: list[str]) -> None:
    given = parse(groups(peek(argv, "methods")), argv, "trl-ext compare", SUMMARY)
    with logs_to_stderr():
        comparison = build(given)
        result = comparison.run()
        page, warnings = write_report(comparison.folder)
    if "ranking" not in result:
        raise InputError("Every run failed:\n" + "\n".join(warnings))
    tables = list(filter(None, [ranking_table(result), settings_table(comparison.folder, result)]))
    conclusions = [verdict(result), *warnings]
    write_whole(comparison.folder / "ranking.md", "\n\n".join([*map(_markdown, tables), *conclusions]) + "\n")
    lines = [*map(columns, tables), *conclusions, f"The report is {page}."]
    shown = {"tables": tables, "verdict": verdict(result), "warnings": warnings}
    show(result | shown, given.get("json", False), "\n\n".join(lines))
