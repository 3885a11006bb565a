import re
from dataclasses import dataclass

from trl_ext.options import SHARE, option
from trl_ext.synthesis.config import SynthConfig
from trl_ext.synthesis.drafting import paragraphs, passage_of, shown
from trl_ext.synthesis.job import Job
from trl_ext.synthesis.sample import Drop, Sample
from trl_ext.synthesis.stages.base import Stage
from trl_ext.synthesis.terms import numbers_in, terms_of

MENTIONS_PASSAGE = re.compile(r"\b(?:the|this) (?:given |above |provided )?(?:passage|excerpt)\b", re.IGNORECASE)
STEM = 5  # letters, so that forms of one word count as that word
QUESTION = "Is everything that the answer says stated in the passage, or does it follow from it?"


@dataclass
class Ground(Stage):
    """Drop answers that their passage does not support.

    A small teacher agrees to nearly anything, so the words and numbers are checked before it is asked.
    """

    needs = "documents"
    min_overlap: float = option(0.5, "The share of the answer's new words that the passage must have.", SHARE)
    judge: bool = option(True, "Also ask the teacher.")

    def calls(self, config: SynthConfig) -> int:
        return int(self.judge)

    def __call__(self, sample: Sample, job: Job) -> Sample:
        if not job.config.with_passage and MENTIONS_PASSAGE.search(f"{sample.question} {sample.answer}"):
            raise Drop("it speaks of the passage, which the student will not see")
        if self.min_overlap and not job.config.answer_tag:  # a worked solution has words and numbers of its own
            if numbers_in(sample.answer) - numbers_in(f"{sample.passage}\n{sample.question}"):
                raise Drop("the answer has a number that its passage lacks")
            new = _stems(sample.answer) - _stems(sample.question)
            if len(new & _stems(sample.passage or "")) < self.min_overlap * len(new):
                raise Drop("most of the answer's words are not in its passage")
        prompt = paragraphs(passage_of(sample), shown(sample), QUESTION)
        if self.judge and not job.write(prompt, {"supported": bool})["supported"]:
            raise Drop("the teacher finds the answer unsupported")
        return sample


def _stems(text: str) -> set[str]:
    """The stems of a text's words, without short Latin ones such as "yes" and "the", which any passage has."""
    return {term[:STEM] for term in terms_of(text) if len(term) > 3 or not (term.isascii() and term.isalpha())}
