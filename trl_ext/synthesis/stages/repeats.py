"""Drop questions that were seen before: in this run, or in the evaluation data."""

from dataclasses import dataclass

from trl_ext.data.convert import checked_rows
from trl_ext.data.examples import guess_task
from trl_ext.data.problems import BadRows
from trl_ext.data.sources import has_splits, load_dataset
from trl_ext.options import POSITIVE, Check, option
from trl_ext.rewards.texts import content_of
from trl_ext.synthesis.config import SynthConfig
from trl_ext.synthesis.job import Job
from trl_ext.synthesis.near import NearIndex
from trl_ext.synthesis.sample import Drop, Sample
from trl_ext.synthesis.stages.base import Stage
from trl_ext.synthesis.terms import runs_of, terms_of

FINDABLE: Check = (lambda value: 0.6 <= value <= 1, "from 0.6 to 1")  # below that, the index misses many


@dataclass
class Deduplicate(Stage):
    at_once = False
    threshold: float = option(0.8, "The Jaccard similarity from which two questions are one.", FINDABLE)

    def prepare(self, config: SynthConfig) -> None:
        self._seen = NearIndex()

    def __call__(self, sample: Sample, job: Job) -> Sample:
        scope = sample.image or (job.config.with_passage and sample.passage) or ""
        similarity = self._seen.similarity(sample.question, scope)
        if similarity >= self.threshold:
            raise Drop("it repeats an earlier question" if similarity == 1 else "it nearly repeats an earlier question")
        self._seen.add(sample.question, scope)
        return sample


@dataclass
class Decontaminate(Stage):
    needs, at_once = "eval_file", False
    threshold: float = option(0.7, "The Jaccard similarity from which two questions are one.", FINDABLE)
    words: int = option(13, "A shared run of this many words is an overlap too.", POSITIVE)

    def prepare(self, config: SynthConfig) -> None:
        self._questions, self._runs = NearIndex(), set[int]()
        split = "test" if has_splits(str(config.eval_file)) else None
        source, bad_rows, count = load_dataset(config.eval_file, split=split, encoding=config.encoding), BadRows(), 0
        for row in checked_rows(guess_task(source), source, bad_rows):
            asked = row.values.get("prompt") or row.values.get("messages") or row.values.get("text", "")
            texts = (
                [asked]
                if isinstance(asked, str)
                else [content_of(message) for message in asked if message["role"] == "user"]
            )
            for text in texts:
                for part in {text, *text.split("\n\n")}:  # an instruction may stand beside the question
                    self._questions.add(part)
                self._runs |= self._runs_of(text)
            count += 1
        bad_rows.stop_if_any(source.name, count, "Mend or remove them.")

    def __call__(self, sample: Sample, job: Job) -> Sample:
        if self._runs & self._runs_of(sample.question) or self._questions.similarity(sample.question) >= self.threshold:
            raise Drop("it overlaps the evaluation data")
        return sample

    def _runs_of(self, text: str) -> set[int]:
        return set(map(hash, runs_of(terms_of(text), self.words)))
