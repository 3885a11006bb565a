"""Which files of a folder belong to a split."""

import os
import re
from pathlib import Path

from trl_ext.data.files import READERS, format_of
from trl_ext.data.split_names import SPLITS, UNCLEAR, NoSuchSplit, SplitNames
from trl_ext.errors import InputError, logger

__all__ = ["NoSuchSplit", "check_one_split", "files_of_split", "in_natural_order"]

NOT_DATA = re.compile(
    r"[.~]|__|(readme|licen[sc]e)(\.|$)|dataset_infos?\.json$|thumbs\.db$|desktop\.ini$", re.IGNORECASE
)
NOTES = (".json", ".md", ".txt")  # beside data in another format, these describe it
SAY_WHICH = (
    "Put the files into folders named `train` and `test`, or name those to read: "
    "with `--dataset_name` and `--eval_dataset_name` in training, and otherwise as a file or a glob."
)


def files_of_split(folder: Path, split: str) -> list[Path]:
    """Files name their split in their path, as in `train.jsonl` or `test/part-1.parquet`. If none does, all train."""
    files = [path for path in folder.rglob("*") if path.is_file()]
    files = in_natural_order([path for path in files if not any(map(NOT_DATA.match, path.relative_to(folder).parts))])
    stems = {path: _stem(path.relative_to(folder)) for path in files if format_of(path) in READERS}
    if not stems:
        raise InputError(f"{folder} has no data file. The formats are {', '.join(READERS)}.")
    names = SplitNames(stems.values())
    if SPLITS.get(split.lower()) == "train":
        chosen = _training_files(folder, stems, names)
        left_out = set(files) - set(chosen)
        left_out -= {path for path, stem in stems.items() if names.is_held_out(stem) and names.is_plain(stem)}
        if chosen and left_out:
            logger.warning(f"In {folder}, not read for training: {_first_names(in_natural_order(list(left_out)))}.")
    else:
        named = set(names.named(split))
        chosen = [path for path, stem in stems.items() if stem in named]
        if not chosen and SplitNames([folder.resolve().name]).named(split):
            chosen = [path for path, stem in stems.items() if names.splits[stem] is None]
    if not chosen:
        found = ", ".join(sorted({name or "train" for name in names.splits.values()} - {UNCLEAR}))
        listed = _first_names([Path(name) for name in names.unclear])
        unclear = f" The split of {listed} is not clear." if names.unclear else ""
        raise NoSuchSplit(f"{folder} has no file for the split `{split}`, only for: {found or 'none'}.{unclear}")
    return chosen


def _training_files(folder: Path, stems: dict[Path, str], names: SplitNames) -> list[Path]:
    named, unnamed, unclear = (
        [path for path, stem in stems.items() if names.splits[stem] == split] for split in ("train", None, UNCLEAR)
    )
    if named:
        if not any(names.is_plain(stems[path]) for path in named):  # beside `train_tickets`, `chat` may train too
            unclear += unnamed
        formats = set(map(format_of, named))
        unclear = [path for path in unclear if format_of(path) in formats or format_of(path) not in NOTES]
    elif unnamed:  # beside `chat`, `web_dev` may name a topic and not the dev split
        held_out = {path: stem for path, stem in stems.items() if names.is_held_out(stem)}
        unclear += [path for path, stem in held_out.items() if not (names.is_plain(stem) or names.has_a_twin(stem))]
    if unclear:
        raise InputError(f"In {folder}, it is not clear whether to train on {_first_names(unclear)}. {SAY_WHICH}")
    return named or unnamed


def check_one_split(pattern: Path, files: list[Path]) -> None:
    """A glob such as `data/*.jsonl` must not join held-out files to the others."""
    folder = os.path.commonpath([file.parent for file in files])
    stems = {file: _stem(file.relative_to(folder)) for file in files}
    names = SplitNames(stems.values())
    held_out = [file for file in files if names.is_held_out(stems[file])]
    if held_out and any(split in (None, "train") for split in names.splits.values()):
        raise InputError(
            f"{pattern} matches held-out files beside others: {_first_names(held_out)}. "
            "Give their folder, or a glob for one split. To train on them all, list them after `--dataset_name`."
        )


def in_natural_order(paths: list[Path]) -> list[Path]:
    """`part-2` before `part-10`."""
    return sorted(paths, key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(20), path.as_posix()))


def _stem(path: Path) -> str:
    return re.sub(r"(?i)\.\w+(\.gz)?$", "", path.as_posix())


def _first_names(paths: list[Path]) -> str:
    return ", ".join(path.name for path in paths[:3]) + (f" and {len(paths) - 3} more" if len(paths) > 3 else "")
