"""The one way in which the teacher is asked for a question with its answer."""

import random
from dataclasses import replace
from itertools import islice

from trl_ext.data.convert import checked_rows
from trl_ext.data.problems import BadRows
from trl_ext.data.sources import load_dataset
from trl_ext.errors import InputError
from trl_ext.rewards.texts import transcript
from trl_ext.synthesis.answers import answer_fields, answer_from
from trl_ext.synthesis.config import SynthConfig
from trl_ext.synthesis.job import Job
from trl_ext.synthesis.sample import Sample

BLANK = Sample("", "")
MAX_EXAMPLES, EXAMPLES_SHOWN = 1000, 3


def read_examples(config: SynthConfig) -> list[Sample]:
    if not config.examples:
        return []
    bad_rows, examples = BadRows(), []
    source = load_dataset(config.examples, encoding=config.encoding)
    for row in islice(checked_rows("sft", source, bad_rows), MAX_EXAMPLES):
        if messages := row.values.get("messages"):
            examples.append(Sample(transcript(messages[:-1]), transcript(messages[-1:])))
        elif "prompt" in row.values:
            examples.append(Sample(transcript(row.values["prompt"]), transcript(row.values["completion"])))
        else:
            raise InputError(f"`examples` needs questions with answers, and {row.where} is plain text.")
    bad_rows.stop_if_any(config.examples, len(examples), "Mend or remove them.")
    return examples


def some_of(samples: list[Sample], seed: object, count: int = EXAMPLES_SHOWN) -> list[Sample]:
    return random.Random(ascii(seed)).sample(samples, min(count, len(samples)))


def shown(sample: Sample) -> str:
    return f"Question: {sample.question}\nAnswer: {sample.answer}"


def paragraphs(*parts: str | None) -> str:
    return "\n\n".join(filter(None, parts))


def passage_of(sample: Sample) -> str | None:
    heading = "Text beside the image" if sample.image else "Passage"
    return sample.passage and f'{heading}:\n"""\n{sample.passage}\n"""'


def draft(
    job: Job, request: str, origin: Sample, examples: list[Sample], draw: int = 0, temperature: float | None = None
) -> Sample:
    """A copy of `origin` with a new question and answer, which the teacher writes from its passage and its image."""
    config = job.config
    prompt = paragraphs(
        f"You write training data for this task: {config.task}",
        paragraphs("Examples of the style:", *map(shown, examples)) if examples else None,
        passage_of(origin),
        " ".join(filter(None, [request, config.question_style, config.answer_style])),
    )
    if temperature is None:
        temperature = config.temperature
    reply = job.write(prompt, {"question": str} | answer_fields(config), temperature, draw, image=origin.image)
    return replace(origin, question=reply["question"], answer=answer_from(reply, config))
