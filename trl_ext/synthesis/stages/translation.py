import re
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from trl_ext.rewards.answers import as_number
from trl_ext.synthesis.answers import final_answer
from trl_ext.synthesis.config import SynthConfig
from trl_ext.synthesis.job import Job
from trl_ext.synthesis.sample import Drop, Sample
from trl_ext.synthesis.stages.base import Stage


@dataclass
class Translate(Stage):
    needs = "language"

    def calls(self, config: SynthConfig) -> int:
        calls = 3 if config.with_passage else 2  # the question, the answer and perhaps the passage
        return calls + 2 if config.student else calls  # the student's right and wrong answers

    def __call__(self, sample: Sample, job: Job) -> Sample:
        config = job.config
        names = ["question", "answer", "passage"] if config.with_passage else ["question", "answer"]
        texts: dict[str, Any] = {name: self._translated(getattr(sample, name), job) for name in names}
        if config.answer_tag and not _is_kept(
            *(final_answer(text, config) for text in (sample.answer, texts["answer"]))
        ):
            raise Drop("its translation changed the final answer")
        texts |= {"right": None, "wrong": None}
        if sample.right and sample.wrong:
            with suppress(Drop):  # the row is sound without its pair, and the replies were counted
                texts |= {"right": self._translated(sample.right, job), "wrong": self._translated(sample.wrong, job)}
        return replace(sample, **texts, extra=sample.extra | {"untranslated": sample.question})

    def _translated(self, text: str, job: Job) -> str:
        config = job.config
        kept = "numbers, code and formulas"
        if config.answer_tag:
            kept += f", and the mark {config.answer_tag},"
        prompt = f'Translate this text into {config.language}. Leave {kept} as they are.\n\n"""\n{text}\n"""'
        role = "translator" if config.translator else "teacher"
        return job.write(prompt, {"translation": str}, role=role)["translation"]


def _is_kept(before: str | None, after: str | None) -> bool:
    """Whether a translation kept the final answer. Words may change, but no number, option letter or formula."""
    if before is None or after is None:
        return False
    if as_number(before) is not None:
        return as_number(before) == as_number(after)
    has_words = re.search(r"(?<![\\\w])[^\W\d_]{2}", before)
    return bool(has_words) or before.replace(" ", "") == after.replace(" ", "")
