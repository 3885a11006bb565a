"""The kinds of job. Each is a command, with that command's own options and checks."""

from collections.abc import Callable
from dataclasses import dataclass, field

from trl_ext.cli import compare, export, synth
from trl_ext.cli import eval as evaluation
from trl_ext.cli.flags import Option, options_of
from trl_ext.cli.script import training_groups
from trl_ext.options import required
from trl_ext.server.work import checks
from trl_ext.server.work.checks import Values
from trl_ext.trainers.settings import trainer_class


@dataclass
class _Subject:
    model: str = required("A finished job's output, or a model on the Hub.")


@dataclass(frozen=True)
class Kind:
    groups: Callable[[list[str]], dict[str, dict[str, Option]]]  # takes the methods, and returns the options by section
    check: Callable[[str, Values], set[str]]  # takes the method and values, and returns the media files that rows name
    first: tuple[str, ...]  # the options that matter most
    output: str = "output_dir"
    title: str | None = None  # the option that is given the job's name
    has_subject: bool = False  # `model` comes before the flags
    defaults: Values = field(default_factory=dict)
    fixed: Values = field(default_factory=dict)
    help: dict[str, str] = field(default_factory=dict)  # in place of the command's

    def options(self, methods: list[str]) -> dict[str, Option]:
        groups = self.groups(methods)
        found = {name: option for title in groups if title != "compatibility" for name, option in groups[title].items()}
        return (options_of(_Subject) if self.has_subject else {}) | found


MODEL_AND_DATA = ("model_name_or_path", "dataset_name")
LEARNING = ("learning_rate", "num_train_epochs", "per_device_train_batch_size", "use_peft")
KINDS = {
    "train": Kind(
        lambda methods: training_groups(trainer_class(methods[0]).config_class),
        checks.check_train,
        (*MODEL_AND_DATA, "reward_funcs", "teacher_model_name_or_path", *LEARNING, "eval_split"),
        title="run_name",
        defaults={"logging_steps": 1, "save_total_limit": 2},
        fixed={"resume_from_checkpoint": "auto", "disable_tqdm": True},
    ),
    "synth": Kind(
        lambda _: synth.groups(), checks.check_synth, ("task", "documents", "rows", "teacher", "teacher_url", "student")
    ),
    "compare": Kind(
        compare.groups, checks.check_compare, ("methods", *MODEL_AND_DATA, *LEARNING, "reward_funcs"), title="title"
    ),
    "eval": Kind(
        lambda _: evaluation.groups(),
        checks.check_eval,
        ("model", "dataset_name", "base", "tasks", "num_fewshot", "task_limit", "reward_funcs", "judge", "judge_url"),
        title="title",
        help={"dataset_name": "Held-out rows. Leave it empty for those that the run held out itself."},
        has_subject=True,
    ),
    "export": Kind(
        lambda _: {"options": options_of(export.Options)},
        checks.check_export,
        ("model", "format", "dtype", "quantize"),
        "output",
        has_subject=True,
    ),
}
