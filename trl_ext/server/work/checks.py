"""Find out, before a job is queued, what would stop it. Each check returns the media files that the rows name."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from trl_ext.cli import compare, export
from trl_ext.cli import eval as evaluation
from trl_ext.data.convert import checked_rows
from trl_ext.data.examples import Reader, ReadRows, are_scored_answers, fields_of, guess_task
from trl_ext.data.media_rows import row_media
from trl_ext.data.mixing import Mixture
from trl_ext.data.problems import BadRows
from trl_ext.data.sources import Source
from trl_ext.errors import InputError
from trl_ext.evaluation.config import EvalConfig
from trl_ext.methods import METHODS
from trl_ext.options import take
from trl_ext.runs.folder import has_weights
from trl_ext.server.refusals import Refusal
from trl_ext.synthesis import SynthConfig, estimate
from trl_ext.synthesis.stages import stages_of
from trl_ext.trainers.data_arguments import DataArguments
from trl_ext.trainers.settings import configure, option_names, trainer_class

Values = dict[str, Any]

# For each layout: what it holds, and the usual method for it.
LAYOUTS = {
    "sft": ("prompts with one answer each", "sft"),
    "preference": ("pairs of a chosen and a rejected answer", "dpo"),
    "scored": ("answers with a score each", "rft"),
    "unpaired": ("answers that are labelled good or bad", "kto"),
    "prompt": ("only prompts", "grpo"),
    "text": ("plain text", "cpt"),
}


def check_train(method: str, values: Values) -> set[str]:
    trainer = trainer_class(method)
    data, args, _ = configure(trainer.config_class, values)
    _check_needs(method, values)
    media = set[str]()
    with _refusing_bad_data():
        for source in _local_sources(data):
            media |= _check_rows_for(method, source, trainer.reader_for(args).read, values)
    return media


def check_compare(_: str, values: Values) -> set[str]:
    comparison, data = compare.build(values), DataArguments(**take(DataArguments, values))
    if len(data.dataset_name) > 1 or data.dataset_streaming:
        raise InputError("A comparison takes one data set as `dataset_name`, and no stream.")
    for variant in comparison.variants:
        _check_needs(variant.method, variant.values)
    media = set[str]()
    with _refusing_bad_data():
        for number, source in enumerate(_local_sources(data)):
            task = guess_task(source)
            media |= _check_rows(source, _converting(task, values), values)
            _check_measurable(task, comparison.measuring)
            if number == 0 and _exist_locally(*data.dataset_name):
                # One method for each layout. Supervised methods are given the good answers of pairs.
                for layout, method in {METHODS[it.method].data: it.method for it in comparison.variants}.items():
                    if layout != task and not (layout == "sft" and task in ("preference", "unpaired")):
                        _check_rows_for(method, source, _converting(layout, values), values)
    return media


def check_eval(_: str, values: Values) -> set[str]:
    evaluation.check(values)
    model, name = values["model"], values.get("dataset_name")
    is_there = _exist_locally(name) if name else not (values.get("tasks") or _is_still_to_come(model))
    if not is_there:
        return set()
    with _refusing_bad_data():
        source, task, config = evaluation.find_rows(model, values)
        assert source and task  # only episodes can do without, and the server offers none
        _check_measurable(task, config)
        return _check_rows(source, _converting(task, values), values)


def check_synth(_: str, values: Values) -> set[str]:
    config = SynthConfig(**values)
    if config.teacher_url and not values.get("teacher"):
        raise InputError("Give `teacher`: the name of the model to ask at `teacher_url`.")
    stages_of(config)
    files = filter(None, [*config.documents, *config.images, config.examples, config.eval_file])
    if _exist_locally(*files) and not config.hub_search:
        estimate(config)
    return set()


def check_export(_: str, values: Values) -> set[str]:
    options = export.Options(**take(export.Options, values))
    try:
        options.check_tools()
    except InputError as error:
        missing = str(error).partition(", or build")[0].removesuffix(".")  # the rest names a flag that is not offered
        raise InputError(f"{missing}. That is for whoever runs this server.") from None
    return set()


def _check_needs(method: str, values: Values) -> None:
    trainer = trainer_class(method)
    has_reward = values.get("reward_funcs") or values.get("reward_model_name_or_path")
    if getattr(trainer, "needs_rewards", False) and not has_reward:
        raise InputError(f"{method} learns from a reward. Give `reward_funcs`: a built-in one or a reward model.")
    teacher = "teacher_model_name_or_path"
    if teacher in option_names(trainer.config_class) and not values.get(teacher):
        raise InputError(f"{method} learns from a second model. Give `{teacher}`.")


def _check_measurable(task: str, config: EvalConfig) -> None:
    if task == "prompt" and not config.needs_answers:
        raise InputError("The data has only prompts, so there is nothing to measure. Give `reward_funcs` or a `judge`.")
    if task == "text" and config.needs_answers:
        raise InputError("`reward_funcs` and a `judge` need prompts, and the data is plain text.")


def _exist_locally(*names: str) -> bool:
    """Only local data is checked now. What is on the Hub, or still to be made, is checked when the job runs."""
    return all(Path(name).exists() for name in names)


def _is_still_to_come(model: str) -> bool:
    return model.startswith("jobs/") and not has_weights(Path(model))


def _local_sources(data: DataArguments) -> Iterator[Source]:
    if _exist_locally(*data.dataset_name):
        train = data.load_train()
        yield from train.sources.values() if isinstance(train, Mixture) else [train]
    if data.eval_dataset_name and _exist_locally(data.eval_dataset_name):
        yield data.load_named_eval()


@contextmanager
def _refusing_bad_data() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise Refusal(400, "invalid_dataset", str(error)) from None


def _check_rows_for(method: str, source: Source, read: ReadRows, values: Values) -> set[str]:
    """Where no row suits the method and they suit another, say that instead of listing them."""
    task = METHODS[method].data
    try:
        return _check_rows(source, read, values)
    except InputError:
        found = task
        with suppress(InputError):
            found = "scored" if are_scored_answers(fields_of(source)) else guess_task(source)
        if found == task or _has_a_good_row(source, read) or not _has_a_good_row(source, partial(checked_rows, found)):
            raise
    holds, usual = LAYOUTS[found]
    raise InputError(f"{source.name} holds {holds}, which {method} cannot train on. Such rows suit `--method {usual}`.")


def _has_a_good_row(source: Source, read: ReadRows) -> bool:
    return next(read(source, BadRows()), None) is not None


def _converting(task: str, values: Values) -> ReadRows:
    """Read as a comparison or an evaluation does. Unlike a trainer, these make pairs of scored answers."""
    if "dataset_text_field" in values:
        return Reader(task, values["dataset_text_field"]).read
    return partial(checked_rows, task)


def _check_rows(source: Source, read: ReadRows, values: Values) -> set[str]:
    bad_rows = BadRows(values.get("skip_bad_rows", False))
    count, media = 0, set[str]()
    for row in read(source, bad_rows):
        count += 1
        media.update(item.path for item in row_media(row.values))
    bad_rows.judge(source.name, count + bad_rows.count)
    return media
