"""Generate answers during evaluation, and score them with the user's function."""

import math
from collections.abc import Callable
from itertools import islice
from statistics import fmean
from typing import Any

from accelerate import PartialState
from accelerate.utils import gather_object

from trl_ext.data.encoding import Encoder
from trl_ext.data.examples import CheckedRow, Reader
from trl_ext.data.messages import say
from trl_ext.data.problems import BadRows
from trl_ext.data.sources import Source
from trl_ext.errors import InputError
from trl_ext.generation.interface import Generator, Prompt, Sampling
from trl_ext.generation.reply_text import ReplyText
from trl_ext.models.loading import stop_tokens
from trl_ext.rewards.reward_set import shown_to_rewards
from trl_ext.sequences import share

ScoreFunction = Callable[..., Any]


class AnswerScorer:
    """Answers the first rows of a data set greedily. In a conversation, the last assistant turn is the reference."""

    def __init__(
        self, function: ScoreFunction, source: Source, reader: Reader, encoder: Encoder, count: int | None
    ) -> None:
        self.function = function
        self._text = ReplyText(encoder.tokenizer)
        rows = list(islice(reader.read(source, BadRows()), count))
        split = [_prompt_and_reference(row) for row in rows]
        self.prompts, self.references = [prompt for prompt, _ in split], [reference for _, reference in split]
        self.sequences = [
            encoder.prompt(row.values | {"prompt": prompt}) for row, prompt in zip(rows, self.prompts, strict=True)
        ]
        names = sorted({name for row in rows for name in row.columns} - {"prompts", "completions", "references"})
        self.columns = {name: [row.columns.get(name) for row in rows] for name in names}

    def score(self, model: Any, generator: Generator, max_new_tokens: int) -> dict[str, float]:
        state, greedy = PartialState(), Sampling(temperature=0, stop_tokens=stop_tokens(model))
        first, end = share(len(self.sequences), state.process_index, state.num_processes)
        own = self.sequences[first:end]
        prompts = [Prompt(tuple(sequence.tokens.tolist()), 0, max_new_tokens, sequence.media) for sequence in own]
        with generator.serving(model, 0):
            answers = generator.generate(prompts, greedy)
        texts = gather_object([self._text.decode(answer.tokens, greedy.stop_tokens) for answer in answers])
        completions = [text if isinstance(self.prompts[0], str) else [say("assistant", text)] for text in texts]
        result = self.function(
            **shown_to_rewards(self.prompts), completions=completions, references=self.references, **self.columns
        )
        metrics = {}
        for name, values in (result if isinstance(result, dict) else {"score": result}).items():
            if not hasattr(values, "__len__") or len(values) != len(texts):
                function = getattr(self.function, "__name__", "eval_score_func")
                raise InputError(f"`{function}` must return one value for each of the {len(texts)} completions.")
            metrics[name] = fmean([float(value) for value in values if value is not None] or [math.nan])
        return metrics


def _prompt_and_reference(row: CheckedRow) -> tuple[Any, Any]:
    if "prompt" in row.values:
        return row.values["prompt"], row.values["completion"]
    if "messages" not in row.values:
        raise InputError(
            f"{row.where} has no prompt for `eval_score_func`. Use `messages`, or `prompt` and `completion`."
        )
    messages = row.values["messages"]
    last = max(index for index, message in enumerate(messages) if message["role"] == "assistant")
    return messages[:last], [messages[last]]
