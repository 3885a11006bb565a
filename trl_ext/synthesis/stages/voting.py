from dataclasses import dataclass, replace

from trl_ext.options import NOT_NEGATIVE, POSITIVE, SHARE, option
from trl_ext.synthesis.answers import answer_fields, answer_from, are_same
from trl_ext.synthesis.config import SynthConfig
from trl_ext.synthesis.drafting import paragraphs, passage_of
from trl_ext.synthesis.job import Job
from trl_ext.synthesis.sample import Drop, Sample
from trl_ext.synthesis.stages.base import Stage


@dataclass
class Vote(Stage):
    """Keep the majority answer among the draft and fresh ones. An unreadable vote counts against every answer."""

    compares = True
    votes: int = option(4, "Fresh answers to each question.", POSITIVE)
    min_agreement: float = option(0.5, "The share of all votes that the winner needs.", SHARE)
    temperature: float = option(0.7, "For the fresh answers.", NOT_NEGATIVE)

    def calls(self, config: SynthConfig) -> int:
        comparisons = self.votes * (self.votes + 1) // 2 if config.matching == "judge" else 0
        return self.votes + comparisons

    def __call__(self, sample: Sample, job: Job) -> Sample:
        has_given_answer = sample.dataset and not sample.rewritten  # from its data set, not from the teacher
        if sample.agreement is not None or has_given_answer:
            return sample
        config = job.config
        prompt = paragraphs(passage_of(sample), f"Answer this question: {sample.question}", config.answer_style)
        replies = job.write_many(prompt, answer_fields(config), self.temperature, range(self.votes), sample.image)
        groups = [[sample.answer]]
        for answer in (answer_from(reply, config) for reply in replies if reply):
            if same := next((group for group in groups if are_same(job, sample.question, group[0], answer)), None):
                same.append(answer)
            else:
                groups.append([answer])
        winners, *others = sorted(groups, key=len, reverse=True)
        agreement = len(winners) / (self.votes + 1)
        if agreement < self.min_agreement or (others and len(others[0]) == len(winners)):
            raise Drop("the teacher's answers disagree")
        return replace(sample, answer=winners[0], agreement=agreement)
