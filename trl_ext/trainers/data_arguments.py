"""The flags that say what a training script trains on."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from trl_ext.data import load_dataset, mix
from trl_ext.data.sources import has_splits
from trl_ext.errors import InputError, did_you_mean
from trl_ext.options import option

if TYPE_CHECKING:
    from trl_ext.trainers.run_config import RunConfig

# The keys of an entry in `datasets`, as TRL spells them, and `load_dataset`'s names for them.
ENTRY_KEYS = {
    "path": "name",
    "name": "config",
    **{key: key for key in ("split", "columns", "as_chat", "sample_by", "encoding", "weight")},
}


@dataclass
class DataArguments:
    dataset_name: list[str] = option([], "A file, a folder, a glob or a data set on the Hub. Several are mixed.")
    dataset_config: str | None = option(None, "The configuration of a Hub data set.")
    dataset_train_split: str = option("train", "The split to train on.")
    dataset_test_split: str = option("test", "The split to evaluate on.")
    dataset_streaming: bool = option(False, "Read the data as training goes. Needs `max_steps`.")
    eval_dataset_name: str | None = option(None, "Evaluation data, if it is not a split of `dataset_name`.")
    columns: dict[str, str] | str | None = option(
        None, "Which of your columns is which field: prompt=Frage,chosen=Gut."
    )
    as_chat: bool = option(False, "Read plain prompts and answers as user and assistant turns.")
    sample_by: str | None = option(None, "What makes a row in a text file: line, paragraph or document.")
    allow_media_urls: bool = option(False, "Fetch the images and clips that rows give as URLs.")
    dataset_weights: list[float] | None = option(None, "Each data set's share of a step. None takes each row once.")
    mixing_strategy: str = option("exact", "exact shares in each step, or random draws.")
    datasets: list[dict[str, Any]] | None = option(None, "In place of `dataset_name`: a `path` and options for each.")
    encoding: str | None = option(None, "Of text files that are not UTF-8, such as cp1250. None detects it.")

    def __post_init__(self) -> None:
        if bool(self.dataset_name) == bool(self.datasets):
            raise InputError("Give either `--dataset_name` or `datasets`.")
        if self.datasets and self.dataset_weights:
            raise InputError("With `datasets`, give each entry its own `weight` instead of `dataset_weights`.")

    def load_train(self) -> Any:
        entries = self._entries(self.dataset_train_split)
        weights = [entry.pop("weight", None) for entry in entries]
        sources = [self._load(entry) for entry in entries]
        if any(weight is not None for weight in weights) or self.dataset_weights or self.mixing_strategy != "exact":
            return mix(sources, self.dataset_weights or (weights if self.datasets else None), self.mixing_strategy)
        return mix(sources) if len(sources) > 1 else sources[0]

    def load_eval(self, config: "RunConfig") -> Any:
        """The evaluation data, or `None` if there is to be none or the trainer will hold some out."""
        if self.eval_dataset_name:
            return self.load_named_eval()
        if config.eval_split or not (config.do_eval or config.eval_on_start):
            return None
        if len(self.dataset_name) != 1 or not (has_splits(self.dataset_name[0]) or self.dataset_test_split != "test"):
            raise InputError("There is no split to evaluate on. Give `--eval_dataset_name`, or `--eval_split 0.05`.")
        return self._load(
            {"name": self.dataset_name[0], "config": self.dataset_config, "split": self.dataset_test_split}
        )

    def load_named_eval(self) -> Any:
        if not self.eval_dataset_name:
            return None
        is_split = has_splits(self.eval_dataset_name) or self.dataset_test_split != "test"
        return self._load({"name": self.eval_dataset_name, "split": self.dataset_test_split if is_split else None})

    def _entries(self, split: str) -> list[dict[str, Any]]:
        shared = {"config": self.dataset_config, "split": None if split == "train" else split}
        entries = []
        for entry in self.datasets or [{"path": name} for name in self.dataset_name]:
            if not isinstance(entry, dict) or "path" not in entry:
                raise InputError(f"Each entry of `datasets` needs a `path`, and {entry!r} has none.")
            for key in entry.keys() - ENTRY_KEYS.keys():
                raise InputError(
                    f"An entry of `datasets` takes {', '.join(ENTRY_KEYS)}, not `{key}`.{did_you_mean(key, ENTRY_KEYS)}"
                )
            entries.append(shared | {ENTRY_KEYS[key]: value for key, value in entry.items()})
        return entries

    def _load(self, entry: dict[str, Any]) -> Any:
        shared: dict[str, Any] = {
            "streaming": self.dataset_streaming,
            "columns": self.columns,
            "as_chat": self.as_chat,
            "sample_by": self.sample_by,
            "allow_media_urls": self.allow_media_urls,
            "encoding": self.encoding,
        }
        return load_dataset(**shared | entry)
