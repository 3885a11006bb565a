"""Which split the name of a file or a sheet stands for."""

import re
from collections.abc import Iterable

from trl_ext.errors import InputError

SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation", "holdout", "heldout"), "test"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
}
FILLERS = frozenset(("set", "data", "dataset", "split", "part", "shard", "chunk", "rows", "examples", "samples", "v"))
GLUED = re.compile(rf"\b({'|'.join(SPLITS)})({'|'.join(FILLERS)})\b")
SHARD = re.compile(r"\d+-of-\d+.*")
MAY_BE_HELD_OUT = re.compile(r"test|eval|valid|h[oe]ldout")  # at the start of a word, as in `testcases`
UNCLEAR = "unclear"


class NoSuchSplit(InputError):
    pass


class SplitNames:
    """Assigns splits to names, which are paths without an extension or the titles of sheets.

    The names are judged together, since one can make another clear.
    """

    def __init__(self, names: Iterable[str]) -> None:
        self._parts = {name: [_words(part) for part in name.split("/")] for name in names}
        self._all = {_canonical(words) for parts in self._parts.values() for words in parts}
        self.splits = {name: self._split_of(parts) for name, parts in self._parts.items()}
        self.unclear = [name for name, split in self.splits.items() if split == UNCLEAR]

    def named(self, split: str) -> list[str]:
        """The names that stand for a split, which may be one of the user's own."""
        word = split.lower()
        if word not in SPLITS:
            pattern = re.compile(rf"(?<![a-z]){re.escape(word)}(?![a-z])")
            found = [name for name in self.splits if pattern.search(name.lower())]
            # `sft` finds `train_sft` and `test_sft`, which must not be joined.
            return [name for name in found if not self.is_held_out(name)] or found
        found = [name for name in self.splits if self.splits[name] == SPLITS[word]]
        if SPLITS[word] == "train":
            return found
        return [name for name in found if any(word in words for words in self._parts[name])] or found

    def is_held_out(self, name: str) -> bool:
        return self.splits[name] in ("test", "validation")

    def is_plain(self, name: str) -> bool:
        """Whether a component of the path is only a split's name, as `train` is and `train_tickets` is not."""
        return any(map(_is_plain, self._parts[name]))

    def has_a_twin(self, name: str) -> bool:
        """Whether the same name also exists without its split suffix, as `chat` does for `chat_test`."""
        return any(words and words[-1] in SPLITS and _canonical(words[:-1]) in self._all for words in self._parts[name])

    def _split_of(self, parts: list[list[str]]) -> str | None:
        found = {self._split_of_part(words) for words in parts} - {None}
        plain = {SPLITS[words[0]] for words in parts if _is_plain(words)}
        if len(plain) == 1 and found == plain | {UNCLEAR}:  # as in `train/dev_tools`
            return plain.pop()
        return UNCLEAR if len(found) > 1 else next(iter(found), None)

    def _split_of_part(self, words: list[str]) -> str | None:
        indices = [index for index, word in enumerate(words) if word in SPLITS]
        found = {SPLITS[words[index]] for index in indices}
        if not found:
            return UNCLEAR if any(map(MAY_BE_HELD_OUT.match, words)) else None
        if len(found) == 1 and (found == {"train"} or indices[-1] == len(words) - 1):
            return found.pop()
        canonical = _canonical(words)
        if canonical[-1] in ("test", "validation") and canonical[:-1] in self._all:  # `training_test` beside `training`
            return canonical[-1]
        for index in reversed(indices):  # `dev_tools_train` beside `dev_tools_test`, `test_sft` beside `train_sft`
            others = set(SPLITS.values()) - {canonical[index]}
            if any((*canonical[:index], other, *canonical[index + 1 :]) in self._all for other in others):
                return canonical[index]
        return UNCLEAR


def _canonical(words: list[str]) -> tuple[str, ...]:
    return tuple(SPLITS.get(word, word) for word in words)


def _is_plain(words: list[str]) -> bool:
    return len(words) == 1 and words[0] in SPLITS


def _words(name: str) -> list[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W\d_]+", " ", SHARD.sub("", name)).lower()
    spaced = GLUED.sub(r"\1", re.sub(r"\b(h[oe]ld) out", r"\1out", spaced))
    return [word for word in spaced.split() if word not in FILLERS]
