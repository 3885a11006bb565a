"""Rows from the teacher's own knowledge: plain, Self-Instruct (2212.10560) and Evol-Instruct (2304.12244)."""

from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from math import ceil

from trl_ext.synthesis.config import SynthConfig
from trl_ext.synthesis.drafting import BLANK, draft, read_examples, shown, some_of
from trl_ext.synthesis.job import Job
from trl_ext.synthesis.sample import Drop, Sample

TOPICS_IN_A_CALL, MAX_TOPIC_CALLS, ROWS_FOR_A_TOPIC = 20, 10, 5
FIRST_WAVE, LARGEST_WAVE = 8, 1024
DEEPER = (
    "adding one constraint",
    "making it need several steps of reasoning",
    "replacing what is general by something specific",
    "asking for more depth",
)


class Distillation:
    def __init__(self, config: SynthConfig) -> None:
        self._examples, self._topics = read_examples(config), list[str]()
        self._is_plain = config.distillation == "plain"
        if self._is_plain:
            rows_on_topics = config.rows
        elif self._examples:
            rows_on_topics = 0
        else:  # the first wave has nothing else to grow from
            rows_on_topics = FIRST_WAVE
        self.other_calls = min(MAX_TOPIC_CALLS, ceil(rows_on_topics / (TOPICS_IN_A_CALL * ROWS_FOR_A_TOPIC)))

    def samples(self, job: Job) -> Iterator[Sample]:
        for draw in range(self.other_calls):
            self._add_topics(job, draw)
        if self._is_plain:
            return job.map(0, partial(self._on_a_topic, job), range(job.config.rows))
        return self._in_waves(job)

    def _add_topics(self, job: Job, draw: int) -> None:
        prompt = f"List {TOPICS_IN_A_CALL} different topics, of a few words each, for this task: {job.config.task}"
        if self._topics:
            prompt += f"\n\nThese are taken: {'; '.join(self._topics)}"
        (found,) = job.write_many(prompt, {"topics": list}, job.config.temperature, [draw])
        self._topics = list(dict.fromkeys([*self._topics, *(found["topics"] if found else [])]))

    def _on_a_topic(self, job: Job, number: int) -> Sample:
        # Topics are taken in order at first, so that more `rows` leave the earlier ones as they were.
        topic = f" about {self._topics[number // ROWS_FOR_A_TOPIC % len(self._topics)]}" if self._topics else ""
        request = f"Write one new question{topic}, and its answer."
        return draft(job, request, BLANK, some_of(self._examples, number), number)

    def _in_waves(self, job: Job) -> Iterator[Sample]:
        """Draft rows in waves. Each draws only on earlier waves, so no row depends on which call returns first."""
        grow = self._self_instruct if job.config.distillation == "self_instruct" else self._evol_instruct
        made, start = deque[Sample](maxlen=LARGEST_WAVE), 0
        while start < job.config.rows and not job.is_out_of_tokens:
            end = min(job.config.rows, start + min(LARGEST_WAVE, max(FIRST_WAVE, start)))
            work = partial(grow, job, list(made)) if made or self._examples else partial(self._on_a_topic, job)
            for sample in job.map(0, work, range(start, end)):
                made.append(sample)
                yield sample
            start = end

    def _self_instruct(self, job: Job, made: list[Sample], number: int) -> Sample:
        given = some_of(self._examples, number)
        request = "Write one new question and its answer, in the style of the examples, on another subject."
        return draft(job, request, BLANK, given + some_of(made, number, 5 - len(given)), number)

    def _evol_instruct(self, job: Job, made: list[Sample], number: int) -> Sample:
        parents = made[::-1] or self._examples
        parent = parents[number // 2 % len(parents)]
        if number % 2:
            change = "Write a new question in the same field, as hard as that one but on a rarer topic"
            origin = BLANK
        else:
            change = f"Rewrite that question to be harder, by {DEEPER[number // 2 % len(DEEPER)]}"
            origin = replace(BLANK, extra={"first_question": parent.question} | parent.extra)
        sample = draft(job, f"{shown(parent)}\n\n{change}, and answer it.", origin, [], number)
        if sample.question == parent.question:
            raise Drop("the question did not evolve")
        return sample
