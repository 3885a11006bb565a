"""Claim an `output_dir` for a run, without harm to what it already holds."""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from trl_ext.errors import InputError, logger
from trl_ext.models.stored import adapter_folder
from trl_ext.runs import checkpoints
from trl_ext.runs.record import RECORDS

IN_USE = "Another run is writing to {}. Stop it, or choose another `output_dir`."
# What a run leaves at the top of its folder besides checkpoints and records, and what is written about its model.
SAVED = (
    *("config.json", "generation_config.json", "training_args.bin", "trainer_state.json", "*_results.json"),
    *("model*.safetensors", "model.safetensors.index.json", "pytorch_model*.bin*", "pytorch_lora_*"),
    *("adapter_config.json", "adapter_model.*", "critic.safetensors", "trl_ext_*", "README.md"),
    *("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "chat_template.jinja", "*processor_config.json"),
    *("_trained_rows.json", "_held_out_rows.json", "first_answers.json", "evaluation", "report.html"),
)

_folders_run_in: set[Path] = set()  # by this process


def check_writable(folder: Path, option: str = "output_dir") -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Choose another `{option}`.") from None


def has_weights(folder: Path) -> bool:
    patterns = ("model*.safetensors", "adapter_model.*", "pytorch_model*.bin", "pytorch_lora_*", "model_index.json")
    return any(any(adapter_folder(folder).glob(pattern)) for pattern in patterns)


@contextmanager
def locked(folder: Path, refusal: str = IN_USE) -> Iterator[None]:
    """Keep other runs out of `folder`. The system frees the lock when this process ends, however that happens."""
    lock = FileLock(folder / ".lock", blocking=False)
    try:
        with suppress(NotImplementedError):  # some network file systems have no locks
            lock.acquire()
    except Timeout:
        raise InputError(refusal.format(folder)) from None
    try:
        yield
    finally:
        lock.release()


def note_run(folder: Path) -> None:
    _folders_run_in.add(folder.resolve())


def was_run_here(folder: Path) -> bool:
    """Whether this process has trained in the folder, as when a notebook's cell is run again."""
    return folder.resolve() in _folders_run_in


def set_aside_run(folder: Path, sources: Sequence[str]) -> None:
    """Move an earlier run's files out of the way. `sources` name what the new run has loaded, and may read again."""
    if not (has_weights(folder) or checkpoints.in_order(folder)):
        return
    if (folder / "model_index.json").exists():  # its parts' folders cannot be told from a user's
        raise InputError(f"{folder} holds a pipeline, which this run would overwrite. Choose another `output_dir`.")
    found = [*checkpoints.in_order(folder), *(path for pattern in SAVED for path in sorted(folder.glob(pattern)))]
    if adapter_folder(folder) != folder:
        found.append(adapter_folder(folder))
    needed = {Path(source).resolve() for source in sources if source}
    if not needed.isdisjoint(path.resolve() for path in (folder, *found)):
        raise InputError(f"{folder} holds a model that this run begins with. Choose another `output_dir`.")
    records = [folder / name for name in RECORDS if (folder / "run.json").exists()]
    logger.info(f"The earlier run in {folder} is now in {set_aside(folder, [*found, *records])}.")


def clear_for_new_run(folder: Path) -> None:
    """Refuse a folder that holds weights. If an earlier run there saved none, move its records aside."""
    found, is_ours = checkpoints.in_order(folder), (folder / "run.json").exists()
    if kept := [path for path in found if (path / checkpoints.SEAL).exists() or not is_ours]:
        raise InputError(
            f"{folder} holds {kept[-1].name} of an earlier run. "
            "Set `resume_from_checkpoint` to go on with it, or `overwrite_output_dir` to move it aside; "
            "or choose another `output_dir`."
        )
    if has_weights(folder):
        raise InputError(
            f"{folder} holds a model, which this run would overwrite. "
            "Set `overwrite_output_dir` to move it aside, or choose another `output_dir`."
        )
    if not is_ours and (theirs := [name for name in RECORDS if (folder / name).exists()]):
        raise InputError(f"{folder} holds a {theirs[0]} that this run would overwrite. Choose another `output_dir`.")
    if is_ours:  # run.json moves last, since it shows that the other files are ours
        aside = set_aside(folder, [*found, *(folder / name for name in RECORDS)])
        logger.info(f"An earlier run here saved no weights. Its records are now in {aside}.")


def set_aside_later(folder: Path, checkpoint: Path) -> None:
    """Move away the checkpoints after the one being resumed. Left in place, they would pass for the run's newest."""
    found = [path.resolve() for path in checkpoints.in_order(folder)]
    if checkpoint.resolve() not in found:
        return
    after = found[found.index(checkpoint.resolve()) + 1 :]
    later = [path for path in after if (path / checkpoints.SEAL).exists()]
    if later:
        logger.info(f"The checkpoints after {checkpoint.name} are now in {set_aside(folder, later)}.")


def set_aside(folder: Path, paths: list[Path]) -> Path:
    """Move `paths` into a new folder `earlier/N`, and return that folder."""
    candidates = (folder / "earlier" / str(number) for number in count(1))
    aside = next(path for path in candidates if not path.exists())
    aside.mkdir(parents=True)
    for path in filter(Path.exists, paths):
        path.rename(aside / path.name)
    return aside


def keep_earlier_from_hub(folder: Path) -> None:
    """`Trainer` uploads the whole folder, apart from what its `.gitignore` names."""
    file = folder / ".gitignore"
    lines = file.read_bytes().splitlines() if file.exists() else []
    if (folder / "earlier").exists() and b"earlier/" not in lines:
        file.write_bytes(b"\n".join([*lines, b"earlier/", b""]))


@contextmanager
def explaining_write_errors(folder: Path) -> Iterator[None]:
    """Turn a failed write into a plain `OSError`. torch and safetensors report a full disk in errors of their own."""
    try:
        yield
    except (OSError, SafetensorError, RuntimeError) as error:
        if not is_write_error(error):
            raise
        raise OSError(cannot_write(folder, error)) from error


def is_write_error(error: BaseException) -> bool:
    return isinstance(error, OSError | SafetensorError) or "inline_container" in str(error) or "iostream" in str(error)


def cannot_write(folder: Path, error: BaseException) -> str:
    free = shutil.disk_usage(next(path for path in (folder, *folder.absolute().parents) if path.exists())).free
    return f"Cannot write {folder}, on a disk with {free / 1e6:,.0f} MB free: {str(error).splitlines()[0]}."
