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
        return 2 + 2 * bool(config.student) + config.with_passage

    def __call__(self, sample: Sample, job: Job) -> Sample:
        config = job.config
        names = ["question", "answer", *["right", "wrong"] * bool(sample.right and sample.wrong)]
        names += ["passage"] * config.with_passage
        texts: dict[str, Any] = {name: self._translated(getattr(sample, name), job) for name in names}
        if config.answer_tag:
            before, after = (final_answer(text, config) for text in (sample.answer, texts["answer"]))
            if after is None or as_number(before or "") != as_number(after):
                raise Drop("its translation changed the final answer")
        return replace(sample, **texts, extra=sample.extra | {"untranslated": sample.question})

    def _translated(self, text: str, job: Job) -> str:
        config = job.config
        kept = "numbers, code and formulas" + f", and the mark {config.answer_tag}," * bool(config.answer_tag)
        prompt = f'Translate this text into {config.language}. Leave {kept} as they are.\n\n"""\n{text}\n"""'
        role = "translator" if config.translator else "teacher"
        return job.write(prompt, {"translation": str}, role=role)["translation"]
