"""Rows of random words, in the lengths that real data has."""

import random
from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.random_models import Model, words
from benchmarks.work import Race, Row
from benchmarks.workloads import say

QUESTION, ANSWER, SYSTEM, TEXT, NEW_TOKENS = (30, 200), (50, 400), 2000, 2048, 256
SMALL_SCALE = 1 / 8


class Writer:
    def __init__(self, vocabulary: int, scale: float) -> None:
        self._rng, self._words, self._scale = random.Random(0), words(vocabulary), scale
        self.system = say("system", self.text(self.scaled(SYSTEM)))

    def scaled(self, length: float) -> int:
        return round(length * self._scale)

    def text(self, length: int) -> str:
        return " ".join(self._rng.choices(self._words, k=length))

    def turns(self, role: str, count: int, lengths: tuple[int, int]) -> list[Row]:
        """One from each of `count` bands of a log-uniform range, so that steps are alike but never the same."""
        shortest, longest = lengths
        shares = [(band + self._rng.random()) / count for band in self._rng.sample(range(count), count)]
        return [say(role, self.text(self.scaled(shortest * (longest / shortest) ** share))) for share in shares]


def prompts(writer: Writer, count: int) -> list[Row]:
    return [{"prompt": [question]} for question in writer.turns("user", count, QUESTION)]


def pairs(writer: Writer, count: int) -> list[Row]:
    rows = prompts(writer, count)
    for side in ("chosen", "rejected"):
        for row, answer in zip(rows, writer.turns("assistant", count, ANSWER), strict=True):
            row[side] = [answer]
    return rows


def dialogues(writer: Writer, count: int) -> list[Row]:
    """Pairs after 1 to 4 earlier exchanges."""
    rows = pairs(writer, count)
    for earlier in range(4):
        longer = [row for number, row in enumerate(rows) if number % 4 >= earlier]
        questions, answers = writer.turns("user", len(longer), QUESTION), writer.turns("assistant", len(longer), ANSWER)
        for row, question, answer in zip(longer, questions, answers, strict=True):
            row["prompt"] = [question, answer, *row["prompt"]]
    return rows


def with_system_prompt(writer: Writer, count: int) -> list[Row]:
    return [row | {"prompt": [writer.system, *row["prompt"]]} for row in pairs(writer, count)]


def texts(writer: Writer, count: int) -> list[Row]:
    """With its end token, each has a length to which TRL adds no padding."""
    return [{"text": writer.text(writer.scaled(TEXT) - 1)} for _ in range(count)]


@dataclass(frozen=True)
class Workload:
    method: str
    write_step: Callable[[Writer, int], list[Row]]
    rows_per_step: int
    target: float  # how many times as fast as TRL's best we mean to be, on an H100
    warm_up: int = 2
    warm_steps: int = 5

    def race(self, model: Model, folder: str, is_small: bool, bf16: bool) -> Race:
        writer = Writer(model.settings["vocab_size"], SMALL_SCALE if is_small else 1)
        rows_per_step = self.rows_per_step // 4 if is_small else self.rows_per_step
        warm_up, warm_steps = (1, 2) if is_small else (self.warm_up, self.warm_steps)
        steps = warm_up + warm_steps + 1  # the last is profiled
        return Race(
            self.method,
            folder,
            [row for _ in range(steps) for row in self.write_step(writer, rows_per_step)],
            rows_per_step,
            bf16,
            lora_targets=model.lora_targets,
            new_tokens=writer.scaled(NEW_TOKENS),
            warm_up=warm_up,
            profiles=True,
        )


WORKLOADS = {
    "pairs": Workload("DPO", pairs, 32, 1.7),
    "dialogues": Workload("DPO", dialogues, 16, 2.5),
    "system": Workload("DPO", with_system_prompt, 8, 4.0),
    "text": Workload("SFT", texts, 8, 1.0),
    "grpo": Workload("GRPO", prompts, 8, 1.5, warm_up=1, warm_steps=3),
}
