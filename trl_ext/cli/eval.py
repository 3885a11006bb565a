"""`trl-ext eval MODEL`."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from trl_ext.cli.flags import Option, leading, options_of, parse
from trl_ext.cli.output import Printing, columns, logs_to_stderr, show
from trl_ext.cli.reading import Reading
from trl_ext.data.folders import NoSuchSplit
from trl_ext.data.sources import Source, has_splits
from trl_ext.errors import InputError, import_extra, logger
from trl_ext.evaluation.config import BenchmarkConfig, EpisodeConfig, EvalConfig
from trl_ext.options import option, take

SUMMARY = "Measure a model against its base, on held-out rows and standard benchmarks, with 95% intervals."
FOR_BENCHMARKS_TOO = {"precision", "generation_rows", "sampling_seed", "trust_remote_code"}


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
    has_episodes = not given.keys().isdisjoint(episode_options())
    config, benchmarks = _measuring(given), BenchmarkConfig(**take(BenchmarkConfig, given))
    # A run's record says how to read its own rows, but it may not ask for anything to be fetched.
    idle = [name for name, value in take(Reading, given).items() if value and name != "allow_media_urls"]
    if idle and not given.get("dataset_name"):
        raise InputError(f"`--{idle[0]}` needs `--dataset_name`.")
    if has_episodes and given.get("task"):
        raise InputError("`--task` has no use with episodes, whose rows are read as in training.")
    if given.get("agent") and given.get("system_prompt"):
        raise InputError("An `agent` writes its own messages, so leave out `--system_prompt`.")
    if benchmarks.tasks:
        import_extra("lm_eval", "lm-eval")
        from trl_ext.evaluation.benchmarks.catalogue import Catalogue

        Catalogue(benchmarks, config.trust_remote_code)


def episode_options() -> dict[str, Option]:
    """These run the user's code, so the server offers none of them."""
    return {name: it for name, it in options_of(EpisodeConfig).items() if name not in options_of(EvalConfig)}


def _open_held_out(reading: Reading, name: str) -> tuple[Source, str]:
    try:
        return replace(reading, split=reading.split or ("test" if has_splits(name) else None)).open(name)
    except NoSuchSplit as error:
        raise InputError(f"{error} Name the one to measure on with `--split`.") from None


def _measuring(given: dict[str, Any]) -> EvalConfig:
    kind = EvalConfig if given.keys().isdisjoint(episode_options()) else EpisodeConfig
    return kind(**take(kind, given))


def _asks_for_rows(given: dict[str, Any]) -> bool:
    """Otherwise, the command is for benchmarks, and the run's own rows are measured only if they can be."""
    config, default = vars(_measuring(given)), vars(EvalConfig())
    changed = {name for name, value in config.items() if name not in default or value != default[name]}
    has_system_prompt = given.get("system_prompt") and not given.get("apply_chat_template")
    return bool(
        given.get("dataset_name") or not given.get("tasks") or changed - FOR_BENCHMARKS_TOO or has_system_prompt
    )


def find_rows(model: str, given: dict[str, Any]) -> tuple[Source | None, str | None, EvalConfig]:
    """The rows, their task, and what to measure on them. There are no rows if an environment is to bring them."""
    from trl_ext.evaluation.own_rows import own_rewards, own_rows
    from trl_ext.runs.held_out_rows import NoHeldOutRows

    config, reading = _measuring(given), Reading(**take(Reading, given))
    has_episodes = isinstance(config, EpisodeConfig)
    if name := given.get("dataset_name"):
        return *_open_held_out(replace(reading, task="prompt") if has_episodes else reading, name), config
    try:
        source, task = own_rows(model, reading.allow_media_urls)
    except NoHeldOutRows:
        if not has_episodes:
            raise
        return None, None, config
    if not config.needs_answers and (rewards := own_rewards(model)):
        logger.info(f"Scoring answers with the run's rewards: {', '.join(rewards)}.")
        config = replace(config, reward_funcs=rewards)
    if task == "prompt" and not config.needs_answers:
        raise InputError("The run's held-out rows have only prompts. Give `reward_funcs` or a `judge` to measure them.")
    return source, "prompt" if has_episodes else task, config


def _evaluate(model: str, given: dict[str, Any], folder: Path) -> tuple[dict[str, Any], dict[str, Any], list[str]]:
    """The summary of the rows, that of the benchmarks, and why no rows were measured if none were."""
    from trl_ext.evaluation.episodes import EpisodeEvaluator
    from trl_ext.evaluation.evaluation import evaluate
    from trl_ext.evaluation.evaluator import Evaluator
    from trl_ext.evaluation.observing import Observer
    from trl_ext.evaluation.served import trained_system_prompt
    from trl_ext.evaluation.stored import read_evaluation
    from trl_ext.runs.origin import base_of

    options, tasks = Options(**take(Options, given)), BenchmarkConfig(**take(BenchmarkConfig, given))
    source: Any = None
    task, config, notes = None, _measuring(given), []
    try:
        source, task, config = find_rows(model, given)
    except InputError as error:
        if _asks_for_rows(given):
            raise
        notes = [f"Only the benchmarks were measured. {error}"]
    if isinstance(config, EpisodeConfig):
        evaluator: Evaluator = (player := EpisodeEvaluator(options.base or base_of(model), config))
        source = source or player.held_out_tasks()
    else:
        evaluator = Evaluator(options.base or base_of(model), config)
    observer, summary, record = Observer(evaluator.load(model), config), {}, {}
    observers = [observer, *filter(None, [evaluator.base])]
    if tasks.tasks:
        from trl_ext.evaluation.benchmarks.running import Benchmarks

        benchmarks = Benchmarks(tasks, config)
        benchmarks.check_templates(observers)
    if not _asks_for_rows(given) and "measures" in (earlier := read_evaluation(folder)):
        hashes = [each.hash_of_weights for each in observers]
        if earlier.get("weights", hashes) == hashes:  # adding benchmarks must not replace what the user measured
            summary, source, notes = earlier, None, []
    if source:
        summary = evaluate(evaluator, observer.model, source, folder, task, None, options.system_prompt, options.title)
    if tasks.tasks:
        system_prompt = trained_system_prompt(model) if options.system_prompt is None else options.system_prompt
        record = benchmarks.run(observers, folder, system_prompt if tasks.apply_chat_template else None, options.title)
    return summary, record, notes


def main(argv: list[str]) -> None:
    model, flags = leading(argv, "the model", "trl-ext eval MODEL")
    offered = groups() | {"benchmarks": options_of(BenchmarkConfig), "episodes": episode_options()}
    given = parse(offered, flags, "trl-ext eval MODEL", SUMMARY)
    check(given)
    from trl_ext.evaluation.benchmarks.summary import benchmark_table
    from trl_ext.evaluation.measures import measure_table
    from trl_ext.evaluation.report import write_report
    from trl_ext.evaluation.stored import IN_A_RUN

    options, run = Options(**take(Options, given)), Path(model).expanduser()
    default_folder = run / IN_A_RUN if (run / "run.json").exists() else Path("outputs", f"{run.name}-evaluation")
    folder = Path(options.output_dir or default_folder).expanduser()
    with logs_to_stderr():
        summary, benchmarks, notes = _evaluate(model, given, folder)
        page, warnings = write_report(folder, title=options.title)
    outcomes = ", ".join(f"{count} {name}" for name, count in summary.get("outcomes", {}).items())
    tables = [measure_table(summary) if summary else [], benchmark_table(benchmarks) if benchmarks else []]
    tables = list(filter(None, tables))
    lines = [*map(columns, tables), outcomes, *warnings, *notes, f"The report is {page}, beside each row's results."]
    result = summary or {name: benchmarks[name] for name in ("model", "base")}
    result |= {"benchmarks": benchmarks["figures"]} if benchmarks else {}
    shown = {"output_dir": folder, "tables": tables, "warnings": warnings + notes}
    show(result | shown, options.json, "\n\n".join(filter(None, lines)))
