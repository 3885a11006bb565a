"""Which files of a folder belong to a split."""

import re
from pathlib import Path

from trl_ext.data.files import READERS, format_of
from trl_ext.errors import InputError, logger

SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("test", "testing", "eval"), "test"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
}
NOT_DATA = re.compile(
    r"[.~]|__|(readme|licen[sc]e)(\.|$)|dataset_infos?\.json$|thumbs\.db$|desktop\.ini$", re.IGNORECASE
)


class NoSuchSplit(InputError):
    pass


def files_of_split(folder: Path, split: str) -> list[Path]:
    """Files name their split in their path, as in `train.jsonl` or `test/part-1.parquet`. If none does, all train."""
    files = [path for path in folder.rglob("*") if path.is_file()]
    files = in_natural_order([path for path in files if not any(map(NOT_DATA.match, path.relative_to(folder).parts))])
    readable = [path for path in files if format_of(path) in READERS]
    if not readable:
        raise InputError(f"{folder} has no data file. The formats are {', '.join(READERS)}.")
    splits = {path: _split_of(path.relative_to(folder), split) for path in readable}
    wanted = SPLITS.get(split, split)
    chosen = [path for path in readable if splits[path] == wanted]
    if not chosen and wanted == "train":
        chosen = [path for path in readable if splits[path] is None]
    if not chosen:
        found = ", ".join(sorted({name or "train" for name in splits.values()}))
        raise NoSuchSplit(f"{folder} has no file for the split `{split}`, only for: {found}.")
    left_out = [path for path in files if path not in chosen and not splits.get(path)]
    if wanted == "train" and (
        left_out := left_out or [path for path in readable if path not in chosen and not splits[chosen[0]]]
    ):
        more = f" and {len(left_out) - 3} more" if len(left_out) > 3 else ""
        logger.warning(f"In {folder}, not read for training: {', '.join(path.name for path in left_out[:3])}{more}.")
    return chosen


def in_natural_order(paths: list[Path]) -> list[Path]:
    """`part-2` before `part-10`."""
    return sorted(paths, key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(20), path.as_posix()))


def _split_of(path: Path, asked_for: str) -> str | None:
    text = path.as_posix().lower()
    if asked_for not in SPLITS and re.search(rf"(?<![a-z]){re.escape(asked_for.lower())}(?![a-z])", text):
        return asked_for
    return next((SPLITS[word] for word in re.findall("[a-z]+", text) if word in SPLITS), None)
