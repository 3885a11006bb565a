"""The kinds of job. Each is a command, with that command's own options and checks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trl_ext.cli import compare, export, synth
from trl_ext.cli import eval as evaluation
from trl_ext.cli.flags import Option, options_of
from trl_ext.cli.reading import Reading
from trl_ext.cli.script import training_groups
from trl_ext.data.convert import checked_rows
from trl_ext.data.examples import Reader, guess_task
from trl_ext.data.media_rows import row_media
from trl_ext.data.mixing import Mixture
from trl_ext.data.problems import BadRows
from trl_ext.data.sources import Source
from trl_ext.errors import InputError
from trl_ext.evaluation.config import EvalConfig
from trl_ext.methods import METHODS
from trl_ext.options import required, take
from trl_ext.server.refusals import Refusal
from trl_ext.synthesis import SynthConfig, estimate
from trl_ext.synthesis.stages import stages_of
from trl_ext.trainers.data_arguments import DataArguments
from trl_ext.trainers.settings import configure, trainer_class

Values = dict[str, Any]


@dataclass
class _Subject:
    model: str = required("A finished job's output, or a model on the Hub.")


@dataclass(frozen=True)
class Kind:
    groups: Callable[[list[str]], dict[str, dict[str, Option]]]  # takes the methods, and returns the options by section
    check: Callable[[str, Values], set[str]]  # takes the method and values, and returns the media files that rows name
    first: tuple[str, ...]  # the options that matter most
    output: str = "output_dir"
    has_subject: bool = False  # `model` comes before the flags
    defaults: Values = field(default_factory=dict)
    fixed: Values = field(default_factory=dict)

    def options(self, methods: list[str]) -> dict[str, Option]:
        groups = self.groups(methods)
        found = {name: option for title in groups if title != "compatibility" for name, option in groups[title].items()}
        return (options_of(_Subject) if self.has_subject else {}) | found


def _exist_locally(*names: str) -> bool:
    """Only local data is checked now. What is on the Hub, or still to be made, is checked when the job runs."""
    return all(Path(name).exists() for name in names)


@contextmanager
def _refusing_bad_data() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise Refusal(400, "invalid_dataset", str(error)) from None


def _check_rows(source: Source, task: str | None, values: Values) -> set[str]:
    bad_rows, task = BadRows(values.get("skip_bad_rows", False)), task or guess_task(source)
    if "dataset_text_field" in values:
        rows = Reader(task, values["dataset_text_field"]).read(source, bad_rows)
    else:
        rows = checked_rows(task, source, bad_rows)
    count, media = 0, set[str]()
    for row in rows:
        count += 1
        media.update(item.path for item in row_media(row.values))
    bad_rows.judge(source.name, count + bad_rows.count)
    return media


def _check_training_data(task: str | None, values: Values) -> set[str]:
    data, media = DataArguments(**take(DataArguments, values)), set[str]()
    with _refusing_bad_data():
        if _exist_locally(*data.dataset_name):
            train = data.load_train()
            for source in train.sources.values() if isinstance(train, Mixture) else [train]:
                media |= _check_rows(source, task, values)
        if data.eval_dataset_name and _exist_locally(data.eval_dataset_name):
            media |= _check_rows(data.load_named_eval(), task, values)
    return media


def _check_train(method: str, values: Values) -> set[str]:
    configure(trainer_class(method).config_class, values)
    return _check_training_data(METHODS[method].data, values)


def _check_compare(_: str, values: Values) -> set[str]:
    compare.build(values)
    return _check_training_data(None, values)


def _check_eval(_: str, values: Values) -> set[str]:
    EvalConfig(**take(EvalConfig, values))
    if not _exist_locally(values["dataset_name"]):
        return set()
    with _refusing_bad_data():
        return _check_rows(*evaluation.open_held_out(Reading(**take(Reading, values)), values["dataset_name"]), values)


def _check_synth(_: str, values: Values) -> set[str]:
    config = SynthConfig(**values)
    stages_of(config)
    files = filter(None, [*config.documents, *config.images, config.examples, config.eval_file])
    if _exist_locally(*files) and not config.hub_search:
        estimate(config)
    return set()


def _check_export(_: str, values: Values) -> set[str]:
    export.Options(**take(export.Options, values))
    return set()


MODEL_AND_DATA = ("model_name_or_path", "dataset_name")
LEARNING = ("learning_rate", "num_train_epochs", "per_device_train_batch_size", "use_peft")
KINDS = {
    "train": Kind(
        lambda methods: training_groups(trainer_class(methods[0]).config_class),
        _check_train,
        (*MODEL_AND_DATA, "reward_funcs", "teacher_model_name_or_path", *LEARNING, "eval_split"),
        defaults={"logging_steps": 1, "save_total_limit": 2},
        fixed={"resume_from_checkpoint": "auto", "disable_tqdm": True},
    ),
    "synth": Kind(
        lambda _: synth.groups(), _check_synth, ("task", "documents", "rows", "teacher", "teacher_url", "student")
    ),
    "compare": Kind(compare.groups, _check_compare, ("methods", *MODEL_AND_DATA, *LEARNING, "reward_funcs")),
    "eval": Kind(
        lambda _: evaluation.groups(),
        _check_eval,
        ("model", "dataset_name", "base", "reward_funcs", "judge", "judge_url"),
        has_subject=True,
    ),
    "export": Kind(
        lambda _: {"options": options_of(export.Options)}, _check_export, ("model", "dtype"), "output", has_subject=True
    ),
}
