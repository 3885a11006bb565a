"""The form of prompts and answers, and whether two answers are the same."""

import re
import threading
from functools import cache, lru_cache
from typing import Any

from trl_ext.errors import import_extra
from trl_ext.rewards.answers import as_number, marked_answers
from trl_ext.rewards.texts import after_thought
from trl_ext.synthesis.config import SynthConfig
from trl_ext.synthesis.job import Job
from trl_ext.synthesis.replies import Fields
from trl_ext.synthesis.sample import Sample
from trl_ext.synthesis.terms import numbers_in

AROUND_A_NUMBER = re.compile(
    r"^(?:the answer is|[a-z]\s*=)\s*|(?:\s+(?!hundred|thousand|\w+illion|dozen|pi\b|squared)[^\W\d_]{2,})+\.?$",
    re.IGNORECASE,
)
_EMBEDDING_LOCK = threading.Lock()


def answer_fields(config: SynthConfig) -> Fields:
    return {"solution": str, "final_answer": str} if config.answer_tag else {"answer": str}


def answer_from(reply: dict[str, str], config: SynthConfig) -> str:
    """The answer in the teacher's reply. The tag is added here and not left to the model, so that every row has it."""
    if not config.answer_tag:
        return reply["answer"]
    final = final_answer(reply["final_answer"], config) or reply["final_answer"]
    return f"{reply['solution']}\n\n{tagged(' '.join(final.split()), config.answer_tag)}"


def tagged(final: str, tag: str) -> str:
    if name := re.fullmatch(r"<(\w+)>", tag):
        return f"{tag}{final}</{name[1]}>"
    return f"\\boxed{{{final}}}" if tag.startswith("\\boxed") else f"{tag} {final}"


def final_answer(text: str, config: SynthConfig) -> str | None:
    """The text in or after the last `answer_tag`, or the whole text if there is no tag to look for."""
    text, tag = after_thought(text).strip(), config.answer_tag
    if not tag:
        return text or None
    if tag.startswith("\\boxed"):
        return ", ".join(marked_answers(text)) or None
    _, found, rest = text.rpartition(tag)
    if not found:
        return None
    closing = f"</{tag[1:]}" if re.fullmatch(r"<\w+>", tag) else "\n"
    return rest.strip().partition(closing)[0].strip() or None


def prompt_of(sample: Sample, config: SynthConfig) -> str:
    """The prompt that the student is asked, which is also the one in the training data."""
    usual = config.answer_tag and f"End with the final answer, written as: {tagged('ANSWER', config.answer_tag)}"
    parts = [config.with_passage and sample.passage, sample.question, config.answer_instruction or usual]
    return "\n\n".join(part for part in parts if isinstance(part, str))


def are_same(job: Job, question: str, answer: str, other: str) -> bool:
    config = job.config
    first, second = final_answer(answer, config), final_answer(other, config)
    if first is None or second is None:
        return False
    if _plain(first) == _plain(second):
        return True
    if as_number(first) is not None or as_number(second) is not None:
        one, two = (as_number(AROUND_A_NUMBER.sub("", text)) for text in (first, second))
        if one is not None and two is not None:
            return abs(one - two) <= config.tolerance * min(1, 10 * max(abs(one), abs(two)))
    if config.matching == "judge":
        first, second = sorted((first, second))
        prompt = f"Question: {question}\n\nAnswer 1: {first}\n\nAnswer 2: {second}\n\nDo the two answers agree?"
        return job.write(prompt, {"agree": bool})["agree"]
    # Embeddings find "30 days" and "60 days" nearly equal, so the numbers must agree first.
    fewer, more = sorted((numbers_in(text) - numbers_in(question) for text in (first, second)), key=len)
    if config.matching == "exact" or not fewer <= more or (more and not fewer):
        return False
    with _EMBEDDING_LOCK:
        cosine = float(_embedding(config.embedding_model, first) @ _embedding(config.embedding_model, second))
    return cosine >= config.min_similarity


def _plain(text: str) -> str:
    return " ".join(text.casefold().split()).strip(" .*$")


@lru_cache(4096)
def _embedding(model: str, text: str) -> Any:
    return embedder(model).encode(text, normalize_embeddings=True, show_progress_bar=False)


@cache
def embedder(name: str) -> Any:
    from trl_ext.models.loading import explaining

    package = import_extra("sentence_transformers", "synthesis")
    with explaining("an embedding model", name):
        return package.SentenceTransformer(name)
