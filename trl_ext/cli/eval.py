"""`trl-ext eval MODEL --dataset_name DATA`."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from trl_ext.cli.flags import Option, leading, options_of, parse
from trl_ext.cli.output import Printing, columns, logs_to_stderr, show
from trl_ext.cli.reading import Reading
from trl_ext.data.folders import NoSuchSplit
from trl_ext.data.sources import Source, has_splits
from trl_ext.errors import InputError, import_extra
from trl_ext.evaluation.config import BenchmarkConfig, EpisodeConfig, EvalConfig
from trl_ext.options import option, take


@dataclass
class Options(Printing):
    dataset_name: str | None = option(
        None, "Held-out rows. Of a folder or a Hub data set, the test split. None takes the run's own."
    )
    base: str | None = option(None, "The model to compare with. None takes the one that a run began with.")
    system_prompt: str | None = option(None, "For rows without one. None takes the run's, and '' is none.")
    title: str | None = option(None, "The report's heading. None takes the run's name.")
    output_dir: str | None = option(None, "For the results. None takes `evaluation` in a run's folder.")


def groups() -> dict[str, dict[str, Option]]:
    """What the server may offer. Task files can run code, so `task_path` is not among it."""
    return {
        "options": options_of(Options),
        "measures": options_of(EvalConfig),
        "benchmarks": {name: it for name, it in options_of(BenchmarkConfig).items() if name != "task_path"},
        "data": options_of(Reading),
    }


def check(given: dict[str, Any]) -> None:
    """Refuse options that cannot work together, and tasks that are unknown or unsafe. This loads no model or data."""
    config, benchmarks = EvalConfig(**take(EvalConfig, given)), BenchmarkConfig(**take(BenchmarkConfig, given))
    if benchmarks.tasks:
        import_extra("lm_eval", "lm-eval")
        from trl_ext.evaluation.benchmarks.catalogue import Catalogue

        Catalogue(benchmarks, config.trust_remote_code)


def episode_options() -> dict[str, Option]:
    """These run the user's code, so the server offers none of them."""
    return {name: it for name, it in options_of(EpisodeConfig).items() if name not in options_of(EvalConfig)}


def open_held_out(reading: Reading, name: str) -> tuple[Source, str]:
    try:
        return replace(reading, split=reading.split or ("test" if has_splits(name) else None)).open(name)
    except NoSuchSplit as error:
        raise InputError(f"{error} Name the one to measure on with `--split`.") from None


def main(argv: list[str]) -> None:
    model, flags = leading(argv, "the model", "trl-ext eval MODEL --dataset_name DATA")
    offered = groups() | {"episodes": episode_options()}
    given = parse(offered, flags, "trl-ext eval MODEL", "Measure a model on held-out data, with 95% intervals.")
    has_episodes = not given.keys().isdisjoint(offered["episodes"])
    if not (given.get("dataset_name") or has_episodes):
        raise InputError("`--dataset_name` is required.")
    given.setdefault("dataset_name", "")
    options, reading = Options(**take(Options, given)), Reading(**take(Reading, given))
    if not options.dataset_name and (idle := take(Reading, given)):
        raise InputError(f"`--{next(iter(idle))}` needs `--dataset_name`.")
    if has_episodes and reading.task:
        raise InputError("`--task` has no use with episodes, whose rows are read as in training.")
    if given.get("agent") and options.system_prompt:
        raise InputError("An `agent` writes its own messages, so leave out `--system_prompt`.")
    config = EpisodeConfig(**take(EpisodeConfig, given)) if has_episodes else EvalConfig(**take(EvalConfig, given))
    from trl_ext.evaluation.evaluation import evaluate
    from trl_ext.evaluation.evaluator import Evaluator
    from trl_ext.evaluation.measures import measure_table
    from trl_ext.evaluation.report import write_report
    from trl_ext.evaluation.stored import IN_A_RUN
    from trl_ext.runs.origin import base_of

    source: Any = None
    task = None
    if options.dataset_name:
        source, task = open_held_out(replace(reading, task="prompt") if has_episodes else reading, options.dataset_name)
    run = Path(model).expanduser()
    default_folder = run / IN_A_RUN if (run / "run.json").exists() else Path("outputs", f"{run.name}-evaluation")
    folder = Path(options.output_dir or default_folder).expanduser()
    with logs_to_stderr():
        base = options.base or base_of(model)
        if isinstance(config, EpisodeConfig):
            from trl_ext.evaluation.episodes import EpisodeEvaluator

            evaluator: Evaluator = (player := EpisodeEvaluator(base, config))
            source = source or player.held_out_tasks()
        else:
            evaluator = Evaluator(base, config)
        summary = evaluate(evaluator, model, source, folder, task, system_prompt=options.system_prompt)
        page, warnings = write_report(folder)
    outcomes = ", ".join(f"{count} {name}" for name, count in summary.get("outcomes", {}).items())
    table = measure_table(summary)
    lines = [columns(table), outcomes, *warnings, f"The report is {page}, beside each row's results."]
    shown = {"output_dir": folder, "tables": [table], "warnings": warnings}
    show(summary | shown, options.json, "\n\n".join(filter(None, lines)))
