"""Find how hard a row is for the student, and move it toward what the student can learn from."""

from dataclasses import dataclass, replace

from trl_ext.options import NOT_NEGATIVE, POSITIVE, option
from trl_ext.synthesis.answers import are_same, prompt_of
from trl_ext.synthesis.config import SynthConfig
from trl_ext.synthesis.drafting import draft, shown
from trl_ext.synthesis.job import Job
from trl_ext.synthesis.sample import Drop, Sample
from trl_ext.synthesis.stages.base import Stage

LEVELS = ("solved", "learnable", "unsolved")
CHANGES = {
    "solved": (
        "harder",
        "Rewrite that question to be a little harder, with one more step or condition, and answer it.",
    ),
    "unsolved": ("easier", "Rewrite that question to be a little easier, with one step fewer, and answer it."),
}


@dataclass
class Difficulty(Stage):
    needs, compares = "student", True
    samples: int = option(8, "The student's answers to each question.", POSITIVE)
    temperature: float = option(1.0, "For those answers.", NOT_NEGATIVE)
    keep: list[str] = option(
        list(LEVELS), "The levels to keep.", (lambda given: all(level in LEVELS for level in given), f"among {LEVELS}")
    )

    def calls(self, config: SynthConfig) -> int:
        return 2 * self.samples if config.matching == "judge" else self.samples

    def __call__(self, sample: Sample, job: Job) -> Sample:
        replies = job.student_answers(prompt_of(sample, job.config), sample.image, self.temperature, self.samples)
        right = [
            reply for reply in replies if not reply.is_cut and are_same(job, sample.question, sample.answer, reply.text)
        ]
        # A whole wrong answer teaches more than one that only ran out of tokens.
        wrong = sorted(
            (reply for reply in replies if reply not in right and reply.text.strip()), key=lambda reply: reply.is_cut
        )
        if len(right) == self.samples:
            level = "solved"
        elif right:
            level = "learnable"
        else:
            level = "unsolved"
        if level not in self.keep:
            raise Drop(f"it is {level}")
        first_right, first_wrong = (found[0].text if found else None for found in (right, wrong))
        return replace(
            sample, solve_rate=len(right) / self.samples, difficulty=level, right=first_right, wrong=first_wrong
        )


@dataclass
class Rewrite(Stage):
    needs = "student"
    harder_temperature: float = option(1.1, "For solved rows.", NOT_NEGATIVE)
    easier_temperature: float = option(0.9, "For unsolved rows.", NOT_NEGATIVE)

    def calls(self, config: SynthConfig) -> int:
        return 1

    def __call__(self, sample: Sample, job: Job) -> Sample:
        if sample.difficulty not in CHANGES:
            return sample
        way, request = CHANGES[sample.difficulty]
        unchecked = replace(sample, agreement=None, solve_rate=None, difficulty=None, right=None, wrong=None)
        origin = replace(unchecked, rewritten=way, extra={"first_question": sample.question} | sample.extra)
        temperature = self.harder_temperature if way == "harder" else self.easier_temperature
        try:
            return draft(job, f"{shown(sample)}\n\n{request}", origin, [], temperature=temperature)
        except Drop:  # the original row is still good, and the unreadable replies were counted
            return sample
