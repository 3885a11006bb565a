"""What to measure a run on when no data is named."""

from pathlib import Path

from trl_ext.data.examples import guess_task
from trl_ext.data.sources import Source, load_dataset
from trl_ext.evaluation.stored import read_comparison
from trl_ext.rewards.lookup import BUILT_IN
from trl_ext.runs.export import find_model
from trl_ext.runs.held_out_rows import NAME_THEM, NoHeldOutRows, find_held_out
from trl_ext.runs.record import read_run


def own_rows(model: str, allow_media_urls: bool = False) -> tuple[Source, str]:
    """The rows that a run, or the comparison that it belongs to, held out; and the task to read them for."""
    folder = Path(model).expanduser()
    if not read_run(run := _run_of(folder)):
        raise NoHeldOutRows(f"{model} is no run's folder, so it has no held-out rows of its own. {NAME_THEM}")
    if read_comparison(outer := run.resolve().parent.parent):
        source = load_dataset(outer / "data" / "test.jsonl")
        return source, guess_task(source)
    return find_held_out(find_model(folder), allow_media_urls)


def own_rewards(model: str) -> list[str] | None:
    """The rewards that a run was trained with, if all are built in. A record is no reason to run any other code."""
    names = read_run(_run_of(Path(model).expanduser())).get("config", {}).get("reward_funcs") or []
    are_safe = all(isinstance(name, str) and name in BUILT_IN and "unsandboxed" not in name for name in names)
    return names if names and are_safe else None


def _run_of(folder: Path) -> Path:
    return folder.parent if folder.name.startswith("checkpoint-") else folder
