"""Questions on the passages that suit the task best."""

from collections.abc import Iterator
from dataclasses import replace

from trl_ext.errors import InputError
from trl_ext.synthesis.config import SynthConfig
from trl_ext.synthesis.drafting import draft, read_examples, some_of
from trl_ext.synthesis.job import Job
from trl_ext.synthesis.progress import Notes
from trl_ext.synthesis.sample import Sample
from trl_ext.synthesis.sources.files import read_all
from trl_ext.synthesis.sources.formats import readers
from trl_ext.synthesis.sources.passages import best_first, chunks
from trl_ext.synthesis.terms import terms_of

MIN_TERMS = 5
REQUEST = "Write one question that the passage answers, and its answer. Use only facts from the passage."
ALONE = "The question will be asked without the passage, so it must name what it is about."
# Each further question on a passage takes the next angle. Some APIs have no seed, and would repeat the first.
ANGLES = (
    "",
    "Ask about its last part.",
    "Ask about a detail, such as a number or a name.",
    "Ask why or how.",
    "Ask about its middle part.",
    "Ask what someone should do in a situation that it covers.",
)


class Documents:
    def __init__(self, config: SynthConfig, notes: Notes) -> None:
        self._examples, self._notes, self.other_calls = read_examples(config), notes, int(not config.keywords)
        self._passages: dict[str, Sample] = {}
        for page in read_all(config.documents, readers(config.encoding), notes, config):
            for text in chunks(page.passage or "", config.chunk_size, config.chunk_overlap):
                self._passages.setdefault(text, replace(page, passage=text))
        if short := [text for text in self._passages if len(terms_of(text)) < MIN_TERMS]:
            notes.add(f"Left out {len(short):,} passages of under {MIN_TERMS} words, such as {short[0][:60]!r}.")
        for text in short:
            del self._passages[text]
        if not self._passages:
            raise InputError("\n".join(["The `documents` have no text to draw on.", *notes[:10]]))

    def samples(self, job: Job) -> Iterator[Sample]:
        config, texts = job.config, list(self._passages)
        order = best_first(texts, " ".join([config.task, *(config.keywords or self._keywords(job))]))
        chosen = [self._passages[texts[number]] for number in order[: config.max_passages]]

        def ask_about(number: int) -> Sample:
            draw, index = divmod(number, len(chosen))
            origin = chosen[index]
            parts = [REQUEST, "" if config.with_passage else ALONE, ANGLES[draw % len(ANGLES)]]
            request = " ".join(filter(None, parts))
            return draft(job, request, origin, some_of(self._examples, (origin.passage, draw)), draw)

        return job.map(0, ask_about, range(config.rows))

    def _keywords(self, job: Job) -> list[str]:
        prompt = f"List up to ten keywords by which to find passages that serve this task: {job.config.task}"
        (found,) = job.write_many(prompt, {"keywords": list}, 0.0, [0])
        if found is None:
            self._notes.add("The teacher gave no keywords, so passages are ranked by the task's words alone.")
        return found["keywords"] if found else []
