"""What data to make, from what, and with which models."""

from dataclasses import dataclass
from typing import Any

from trl_ext.errors import InputError
from trl_ext.generation.endpoints import REASONING_TOKENS, TIMEOUT
from trl_ext.options import (
    BELOW_ONE,
    NOT_NEGATIVE,
    POSITIVE,
    SHARE,
    check_options,
    one_of,
    option,
    refuse_idle,
    required,
)

LISTS = ("documents", "keywords", "images", "hub_datasets", "hub_search", "licences")


@dataclass
class SynthConfig:
    """With no documents, images or Hub data, rows are distilled from the task and its examples."""

    task: str = required("What the trained model is to do, in a sentence or two.")
    output_dir: str = required("The folder for the data and the saved calls. The same command goes on with it.")
    rows: int = option(100, "How many to draft. The stages drop some.", POSITIVE)
    examples: str | None = option(None, "A file of questions and answers, in any layout, to imitate.")
    question_style: str | None = option(None, "More on what the questions are to be like.")
    answer_style: str | None = option(None, "More on what the answers are to be like.")
    answer_tag: str | None = option(None, "What marks a short final answer: <answer>, \\boxed, or a marker like ####.")
    answer_instruction: str | None = option(None, "Added to each prompt. None asks for `answer_tag` in English.")

    documents: list[str] = option([], "PDF, Markdown, text, HTML or docx files, or folders of them.")
    chunk_size: int = option(800, "The longest passage, in characters.", (lambda size: size >= 50, "at least 50"))
    chunk_overlap: int = option(100, "Characters that a passage shares with the one before.", NOT_NEGATIVE)
    keywords: list[str] = option([], "To rank passages by, with the task's words. Without them, the teacher is asked.")
    max_passages: int = option(1000, "Draw on only this many, the best first.", POSITIVE)
    with_passage: bool = option(False, "Put the passage into the prompt, to teach reading rather than recall.")
    images: list[str] = option([], "Pictures, PDFs with figures, or folders of them. Needs a vision teacher.")
    hub_datasets: list[str] = option([], "Data sets to rewrite for the task, as name or name:config, or as files.")
    hub_search: list[str] = option([], "Keywords by which to find such data sets on the Hub.")
    hub_limit: int = option(5, "The data sets to consider for each keyword.", POSITIVE)
    licences: list[str] = option([], "Take only data sets under one of these, such as mit or apache-2.0.")
    min_fit: float = option(5.0, "The teacher rates each data set from 0 to 10.", NOT_NEGATIVE)
    distillation: str = option(
        "plain", "plain, self_instruct or evol_instruct.", one_of("plain", "self_instruct", "evol_instruct")
    )

    stages: list[dict[str, Any] | str] | None = option(
        None, "In order: names, {name: options}, or file.py:function. None takes all that apply."
    )
    eval_file: str | None = option(
        None, "Evaluation data; of a folder, the test split. Rows that overlap it are dropped."
    )
    language: str | None = option(None, "Translate the rows into this language.")
    match: str | None = option(
        None,
        "How answers are compared. None is exact with an `answer_tag`, and else embedding.",
        one_of("exact", "embedding", "judge"),
    )
    tolerance: float = option(
        1e-3, "Numbers this close are the same answer. It shrinks for those under 0.1.", NOT_NEGATIVE
    )
    embedding_model: str = option("sentence-transformers/all-MiniLM-L6-v2", "For `match: embedding`.")
    min_similarity: float = option(0.85, "The cosine from which two answers are the same.", SHARE)

    teacher: str = option("HuggingFaceTB/SmolLM2-1.7B-Instruct", "A model to load here, or its name at `teacher_url`.")
    teacher_url: str | None = option(None, "Such as http://localhost:8000/v1, or https://api.anthropic.com.")
    teacher_api: str = option("openai", "The protocol at `teacher_url`.", one_of("openai", "anthropic"))
    teacher_key_env: str | None = option(None, "The environment variable that holds the teacher's key.")
    request_options: dict[str, Any] | None = option(None, "More fields for each request to the teacher.")
    student: str | None = option(None, "The model to be trained, whose answers tell each row's difficulty.")
    student_url: str | None = option(None, "An OpenAI-compatible endpoint that serves the student.")
    student_key_env: str | None = option(None, "The environment variable that holds the student's key.")
    translator: str | None = option(None, "A model to load here, to translate in place of the teacher.")
    temperature: float = option(0.8, "For drafts.", NOT_NEGATIVE)
    max_tokens: int = option(512, "The longest reply.", POSITIVE)
    reasoning_tokens: int = option(
        REASONING_TOKENS, "Added to `max_tokens` for a model at an endpoint that is seen to reason.", NOT_NEGATIVE
    )
    workers: int = option(16, "Calls in flight at an endpoint, or in one batch of a local model.", POSITIVE)
    timeout: float = option(TIMEOUT, "Seconds for one request.", POSITIVE)
    retries: int = option(8, "Further tries of a request that fails.", NOT_NEGATIVE)
    token_budget: int | None = option(None, "Stop once the calls saved in `output_dir` have used this many.", POSITIVE)
    seed: int = option(0, "For every draw.")

    format: str = option("jsonl", "jsonl, parquet or csv.", one_of("jsonl", "parquet", "csv"))
    test_share: float = option(0.1, "The share of rows that goes into the test files, at least.", BELOW_ONE)
    encoding: str | None = option(None, "Of text files that are not UTF-8, such as cp1250. None detects it.")
    file_names: dict[str, str] | None = option(None, "What to call a source file in the rows, as path: name.")

    def __post_init__(self) -> None:
        for name in LISTS:
            value = getattr(self, name)
            setattr(self, name, list(map(str, value if isinstance(value, list | tuple) else [value])))
        check_options(self)
        if not self.task.strip():
            raise InputError("`task` is empty. Say what the trained model is to do.")
        if not isinstance(self.file_names or {}, dict):
            raise InputError("""Write `file_names` as '{"scans/0017.pdf": "Pump manual"}'.""")
        from_hub = bool(self.hub_datasets or self.hub_search)
        if bool(self.documents) + bool(self.images) + from_hub > 1:
            raise InputError("A run has one source: `documents`, `images` or the Hub. Train on several runs together.")
        if 2 * self.chunk_overlap >= self.chunk_size:
            raise InputError("`chunk_overlap` must be under half of `chunk_size`.")
        for name, has_use in (("keywords", self.documents), ("licences", from_hub)):
            if getattr(self, name) and not has_use:
                raise InputError(f"`{name}` has no use with this source.")
        for_documents = "chunk_size", "chunk_overlap", "max_passages", "with_passage"
        refuse_idle(self, not self.documents, "needs `documents`", *for_documents)
        refuse_idle(self, not self.hub_search, "needs `hub_search`", "hub_limit")
        refuse_idle(self, not from_hub, "is for data sets from the Hub", "min_fit")
        refuse_idle(self, bool(self.documents or self.images or from_hub), "is a source of its own", "distillation")
        refuse_idle(self, self.matching != "embedding", "needs `match: embedding`", "embedding_model", "min_similarity")
        refuse_idle(
            self, not self.teacher_url, "needs `teacher_url`", "teacher_api", "teacher_key_env", "request_options"
        )
        for_endpoints = "timeout", "retries", "reasoning_tokens"
        refuse_idle(self, not (self.teacher_url or self.student_url), "is for an endpoint", *for_endpoints)
        refuse_idle(self, not self.student, "needs a `student`", "student_url")
        refuse_idle(self, not self.student_url, "needs `student_url`", "student_key_env")
        refuse_idle(self, not self.language, "needs a `language`", "translator")

    @property
    def matching(self) -> str:
        return self.match or ("exact" if self.answer_tag else "embedding")
