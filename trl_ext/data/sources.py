"""Where rows come from: files, folders, globs, the Hub, or objects in memory."""

import glob
import re
from collections.abc import Callable, Iterator, Mapping, Sized
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from trl_ext.data.columns import KNOWN_NAMES, Columns, normalise, parse_columns
from trl_ext.data.files import READERS, Hints, format_of, read_file
from trl_ext.data.files.text import check_encoding
from trl_ext.data.files.workbook import has_split_sheets
from trl_ext.data.folders import NoSuchSplit, check_one_split, files_of_split, in_natural_order
from trl_ext.errors import InputError, did_you_mean, logger

RawRow = tuple[str, int, Any]  # its file, its number in that file, and its fields or a `RowError`
TEXT_UNITS = ("line", "paragraph", "document")
NOT_TEXT = (".xlsx", ".parquet", ".arrow")
TRANSFORMS_COMPARED = 200
# The names by which `datasets` knows its readers of local files, with the endings that ours read in the same way.
BUILDERS = {
    "json": (".json", ".jsonl", ".ndjson"),
    "csv": (".csv", ".tsv"),
    "parquet": (".parquet",),
    "arrow": (".arrow",),
    "text": (".txt",),
}


@dataclass(frozen=True)
class Source:
    """Rows that can be read any number of times, and how to understand them."""

    name: str
    rows: Callable[[], Iterator[RawRow]]
    is_stream: bool = False
    set_epoch: Callable[[int], None] = lambda epoch: None
    columns: Columns = ()
    as_chat: bool = False
    allow_media_urls: bool = False
    keeps: Callable[[dict[str, Any]], bool] | None = None  # a filter on checked rows
    reports_bad_rows: bool = True  # false if another `Source` over the same rows already reports them
    # The arguments with which `load_dataset` finds these rows again, and the columns `selected`. None if in memory.
    opened: dict[str, Any] | None = field(default=None, compare=False)


def load_dataset(
    name: Any,
    *,
    config: str | None = None,
    split: str | None = None,
    streaming: bool = False,
    columns: str | Mapping[str, str] | None = None,
    as_chat: bool = False,
    sample_by: str | None = None,
    allow_media_urls: bool = False,
    encoding: str | None = None,
    data_files: str | list[str] | Mapping[str, Any] | None = None,
    data_dir: str | None = None,
) -> Source:
    """Open data for a trainer or for `mix`. Rows are read and checked when they are used.

    Args:
        name: A file, a folder, a glob, the name of a data set on the Hub, or a data set in memory.
        config: The configuration of a Hub data set.
        split: The split of a folder or a Hub data set, by default `train`; or the sheet of a workbook.
        streaming: Read rows as training goes, instead of checking and tokenising them all first.
        columns: Which of your columns is which field, as `{"prompt": "Frage"}` or `"prompt=Frage"`.
        as_chat: Read plain prompts and answers as user and assistant turns, so that the chat template applies.
        sample_by: What makes a row in a text file: `line`, `paragraph` or `document`.
        allow_media_urls: Fetch the images and clips that rows give as URLs, from whichever hosts those name.
        encoding: Of text files that are not UTF-8, such as `cp1250`. It is detected if absent.
        data_files: As in `datasets`: the files or globs to read, or those of each split. They lie within the folder or
            the Hub data set `name`, or else `name` is their format, such as `json`.
        data_dir: The folder within `name` to read, or to look for `data_files` in.
    """
    mapping = parse_columns(columns)
    if sample_by not in (None, *TEXT_UNITS):
        raise InputError(f"`sample_by` must be one of {', '.join(TEXT_UNITS)}, not {sample_by!r}.")
    within = {key: value for key, value in (("data_files", data_files), ("data_dir", data_dir)) if value}
    reading = {"config": config, "split": split, "streaming": streaming, "sample_by": sample_by, "encoding": encoding}
    opened = {"name": str(name), **reading, **within} if isinstance(name, str | Path) else None
    if within:
        files = _files_within(name, config, split or "train", data_files, data_dir)
        name = _name_of(files) if files else name
    else:
        files = _find_files(Path(name).expanduser(), config, split) if isinstance(name, str | Path) else None
    if sample_by and not any(format_of(file) in (".txt", ".md") for file in files or ()):
        raise InputError("`sample_by` is for .txt and .md files.")
    if encoding:
        check_encoding(encoding)
        if all(format_of(file) in NOT_TEXT for file in files or ()):
            logger.warning(f"`encoding` is for text files, so {name if files else 'a data set'} is read without it.")
    if files:
        names = KNOWN_NAMES | {normalise(column) for _, column in mapping}
        sheet = None if within or Path(name).expanduser().is_dir() else split
        hints = Hints(names, sheet, sample_by, encoding, split or "train")
        source = Source(str(name), lambda: _rows_of(files, hints))
    elif isinstance(name, str | Path):
        source = as_source(_load_with_datasets(str(name), config, split or "train", streaming, within), str(name))
    elif config or (split and not (isinstance(name, dict) and split in name)):
        raise InputError("A data set in memory has no `config`, and only the splits that are its keys.")
    else:
        source = as_source(name[split] if split else name, "dataset")
    return replace(
        source,
        is_stream=streaming or source.is_stream,
        columns=mapping or source.columns,
        as_chat=as_chat or source.as_chat,
        allow_media_urls=allow_media_urls or source.allow_media_urls,
        opened=opened or source.opened,
    )


def has_splits(name: str) -> bool:
    path = Path(name).expanduser()
    if path.is_file():
        return format_of(path) == ".xlsx" and has_split_sheets(path)
    return path.is_dir() or not re.search(r"[*?\[]", name)


def as_source(dataset: Any, name: str) -> Source:
    """Accept what a trainer may be given as a data set."""
    if isinstance(dataset, Source):
        return dataset
    if isinstance(dataset, str | Path):
        return load_dataset(dataset)
    if isinstance(dataset, dict):
        raise InputError(f"{name} holds several splits ({', '.join(dataset)}). Pass one of them.")
    if hasattr(dataset, "iloc"):  # a pandas frame iterates over its column names
        dataset = dataset.astype(object).where(dataset.notna(), None).to_dict("records")
    if isinstance(dataset, Iterator) or not (hasattr(dataset, "__iter__") or hasattr(dataset, "__getitem__")):
        raise InputError(
            f"{name} must be a Dataset, an IterableDataset, a list or a path, not {type(dataset).__name__}."
        )
    set_epoch = getattr(dataset, "set_epoch", lambda epoch: None)
    if hasattr(dataset, "format") and dataset.format["type"] not in (None, "custom"):
        dataset = dataset.with_format(None)
    if hasattr(dataset, "format") and dataset.format["type"] == "custom":
        _check_transform(dataset, name)
    dataset = _undecoded(dataset)

    def rows() -> Iterator[RawRow]:
        return ((name, number, row) for number, row in enumerate(_iterate(dataset), 1))

    return Source(name, rows, not isinstance(dataset, Sized), set_epoch)


def _check_transform(dataset: Any, name: str) -> None:
    """Rows are tokenised once, so a transform that is meant to differ from epoch to epoch would be frozen."""
    from datasets.fingerprint import Hasher

    for index in range(min(len(dataset), TRANSFORMS_COMPARED)):
        if Hasher.hash(dataset[index]) != Hasher.hash(dataset[index]):
            raise InputError(
                f"The transform of {name} gives row {index + 1} anew each time, and rows are tokenised only once. "
                "To draw it in each epoch, pass `dataset.to_iterable_dataset().map(...)`; to draw it once, use `map`."
            )


def _undecoded(dataset: Any) -> Any:
    """The data set with `Image` and `Audio` columns left as paths or bytes, instead of decoded at each pass."""
    if not _media_features(getattr(dataset, "features", None)):
        return dataset
    if not hasattr(dataset, "num_rows"):
        return dataset.decode(False)
    if dataset.format["type"] is None:  # a transform expects them decoded
        dataset = dataset.with_format(None)  # a copy, features too
        for feature in _media_features(dataset.info.features):
            feature.decode = False
    return dataset


def _media_features(feature: Any) -> list[Any]:
    if isinstance(feature, dict):
        return [found for inner in feature.values() for found in _media_features(inner)]
    if hasattr(feature, "feature"):
        return _media_features(feature.feature)
    return [feature] if type(feature).__name__ in ("Image", "Audio") else []


def _iterate(dataset: Any) -> Iterator[Any]:
    if hasattr(dataset, "num_rows") and hasattr(dataset, "iter"):  # a `Dataset` is several times as fast in batches
        for batch in dataset.iter(16 if _media_features(dataset.features) else 512):
            yield from (dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True))
    elif hasattr(dataset, "__iter__"):
        yield from dataset
    else:
        yield from (dataset[index] for index in range(len(dataset)))


def _rows_of(files: list[Path], hints: Hints) -> Iterator[RawRow]:
    for file in files:
        name = str(file)
        for number, row in enumerate(read_file(file, hints), 1):
            yield name, number, row


def _find_files(path: Path, config: str | None, split: str | None) -> list[Path] | None:
    """Returns `None` for what the `datasets` library must load."""
    if path.is_dir():
        return (
            None if config or _is_saved_dataset(path) or _is_sliced(split) else files_of_split(path, split or "train")
        )
    if path.is_file():
        files = [path]
    elif re.search(r"[*?\[]", str(path)):
        files = _matches(path)
    elif path.exists():
        raise InputError(f"{path} is a pipe or a device. Rows are read more than once, so save them to a file.")
    elif format_of(path) in READERS or path.is_absolute() or len(path.parts) > 2 or path.parts[:1] == ("..",):
        hint = did_you_mean(path.name, (near.name for near in path.parent.glob("*")))
        raise InputError(f"There is no file or folder {path}.{hint}")
    else:
        return None
    if unknown := [file for file in files if format_of(file) not in READERS]:
        raise InputError(f"Cannot read {unknown[0]}. Save it as one of {', '.join(READERS)}.")
    if config or (split and any(format_of(file) != ".xlsx" for file in files)):
        raise InputError(f"{path} has no {'configurations' if config else 'splits'}, so leave out `{config or split}`.")
    return files


def _files_within(name: Any, config: str | None, split: str, data_files: Any, data_dir: Any) -> list[Path] | None:
    """Returns `None` for what the `datasets` library must load."""
    if not isinstance(name, str | Path) or Path(name).expanduser().is_file():
        raise InputError("With `data_files` or `data_dir`, name a folder, a Hub data set, or a format such as `json`.")
    if not (name in BUILDERS or Path(name).expanduser().is_dir()) or config or _is_sliced(split):
        return None
    folder = Path("" if name in BUILDERS else name).expanduser() / Path(str(data_dir or "")).expanduser()
    if not folder.is_dir():
        raise InputError(f"There is no folder {folder}, which `data_dir` names.")
    if not data_files:
        files = files_of_split(folder, split)
    else:
        patterns = _patterns_of(data_files, split)
        if any("://" in pattern for pattern in patterns):
            return None
        files = [file for pattern in patterns for file in _matches(folder / Path(pattern).expanduser())]
    return files if all(format_of(file) in BUILDERS.get(str(name), READERS) for file in files) else None


def _patterns_of(data_files: Any, split: str) -> list[str]:
    by_split = data_files if isinstance(data_files, Mapping) else {"train": data_files}
    if split not in by_split:
        raise NoSuchSplit(f"`data_files` has no `{split}`, only the splits: {', '.join(map(str, by_split))}.")
    patterns = by_split[split] if isinstance(by_split[split], list | tuple) else [by_split[split]]
    if not patterns or not all(isinstance(pattern, str | Path) for pattern in patterns):
        raise InputError("`data_files` must be a file or a glob, a list of them, or such a list for each split.")
    return list(map(str, patterns))


def _matches(pattern: Path) -> list[Path]:
    if pattern.is_file():
        return [pattern]
    matches = map(Path, glob.glob(str(pattern), recursive=True))  # noqa: PTH207 (`Path.glob` takes no absolute pattern)
    if not (files := in_natural_order([match for match in matches if match.is_file()])):
        raise InputError(f"No file matches {pattern}.")
    check_one_split(pattern, files)
    return files


def _name_of(files: list[Path]) -> str:
    return str(files[0]) if len(files) == 1 else f"{files[0]} and {len(files) - 1:,} more"


def _is_sliced(split: str | None) -> bool:
    """Whether it is written as only `datasets` reads it: `train[:10%]`, or `train+test`."""
    return bool(split and re.search(r"\[.*:.*\]|\+", split))


def _is_saved_dataset(folder: Path) -> bool:
    return (folder / "dataset_dict.json").exists() or ((folder / "state.json").exists() and any(folder.glob("*.arrow")))


def _load_with_datasets(name: str, config: str | None, split: str, streaming: bool, within: dict[str, Any]) -> Any:
    import datasets

    from trl_ext.data.hub_card import check_card

    path = Path(name).expanduser()
    is_local = path.is_dir() or (name in BUILDERS and bool(within))
    try:
        if not is_local:
            check_card(name)
        if within or not _is_saved_dataset(path):
            place = str(path) if path.is_dir() else name
            return datasets.load_dataset(place, config, split=split, streaming=streaming, **within)
        saved = datasets.load_from_disk(path)
    except Exception as error:  # each of the Hub's, the network's and the loaders' own
        kind = NoSuchSplit if re.match("Unknown split|Bad split", str(error)) else InputError
        place = f"Cannot load {name}" if is_local else f"`{name}` is no file or folder, and the Hub cannot give it"
        raise kind(f"{place}: {error}") from error
    splits = saved if isinstance(saved, dict) else {"train": saved}
    if config or split not in splits:
        raise NoSuchSplit(f"{name} has no `{config or split}`, only the splits: {', '.join(splits)}.")
    return splits[split]
