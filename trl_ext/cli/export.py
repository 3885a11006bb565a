"""`trl-ext export RUN --output DIR`."""

from dataclasses import dataclass
from pathlib import Path

from trl_ext.cli.flags import leading, options_of, parse
from trl_ext.cli.output import logs_to_stderr, show
from trl_ext.errors import InputError
from trl_ext.options import option, required

DTYPES = ("float32", "bfloat16", "float16")
SUMMARY = "Write a run's or a checkpoint's model as one plain folder, and check its logits."


@dataclass
class Options:
    output: str = required("The folder to make.")
    dtype: str = option("float32", f"One of {', '.join(DTYPES)}. Half precision can round small updates away.")
    push_to_hub: str | None = option(None, "Also upload it to this repository, as user/name.")
    private: bool = option(True, "Make a new repository private.")
    trust_remote_code: bool = option(False, "Run code that comes with the model.")
    json: bool = option(False, "Print the result as JSON.")

    def __post_init__(self) -> None:
        if self.dtype not in DTYPES:
            raise InputError(f"`--dtype` must be one of {', '.join(DTYPES)}, not {self.dtype!r}.")


def main(argv: list[str]) -> None:
    run, flags = leading(argv, "the run's folder", "trl-ext export RUN --output DIR")
    given = parse({"options": options_of(Options)}, flags, "trl-ext export RUN", SUMMARY)
    options = Options(**given)
    if "private" in given and not options.push_to_hub:
        raise InputError("`--private` needs `--push_to_hub`.")
    from trl_ext.runs.export import export, push

    with logs_to_stderr():
        output = Path(options.output).expanduser()
        result = vars(export(Path(run).expanduser(), output, options.dtype, options.trust_remote_code))
        if options.push_to_hub:
            result["url"] = push(output, options.push_to_hub, options.private)
    show(result, options.json)
