"""Generate answers during evaluation, and score them with the user's function."""

import math
from collections.abc import Callable
from itertools import islice
from statistics import fmean
from typing import Any

import torch
import torch.distributed as dist
from accelerate.utils import gather_object

from trl_ext.data.encoding import Encoder
from trl_ext.data.examples import CheckedRow, Reader
from trl_ext.data.messages import say
from trl_ext.data.problems import BadRows
from trl_ext.data.sources import Source
from trl_ext.engine import Engine
from trl_ext.engine.engine import in_eval_mode
from trl_ext.errors import InputError
from trl_ext.models.weights import is_partitioned
from trl_ext.sequences import batched

ScoreFunction = Callable[..., Any]

# A checkpoint's own generation config would otherwise decide these.
GREEDY = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0, "no_repeat_ngram_size": 0, "use_cache": True}


class AnswerScorer:
    """Answers the first rows of a data set greedily. In a conversation, the last assistant turn is the reference."""

    def __init__(
        self, function: ScoreFunction, source: Source, reader: Reader, encoder: Encoder, count: int | None
    ) -> None:
        self.function = function
        self.tokenizer = encoder.tokenizer
        rows = list(islice(reader.read(source, BadRows()), count))
        split = [_prompt_and_reference(row) for row in rows]
        self.prompts, self.references = [prompt for prompt, _ in split], [reference for _, reference in split]
        self.tokens = [
            encoder.prompt_tokens(row.values | {"prompt": prompt})
            for row, prompt in zip(rows, self.prompts, strict=True)
        ]
        names = sorted({name for row in rows for name in row.columns} - {"prompts", "completions", "references"})
        self.columns = {name: [row.columns.get(name) for row in rows] for name in names}

    def score(self, engine: Engine, batch_size: int, max_new_tokens: int) -> dict[str, float]:
        batches = list(batched(self.tokens, batch_size))
        rank, processes = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        answered = []
        for first in range(0, len(batches), processes):
            number = min(first + rank, len(batches) - 1)  # a spare process repeats a batch, to keep in step
            answered.append((number, self._generate(engine, batches[number], max_new_tokens)))
        texts = [text for _, some in sorted(dict(gather_object(answered)).items()) for text in some]
        completions = [text if isinstance(self.prompts[0], str) else [say("assistant", text)] for text in texts]
        result = self.function(
            prompts=self.prompts, completions=completions, references=self.references, **self.columns
        )
        metrics = {}
        for name, values in (result if isinstance(result, dict) else {"score": result}).items():
            if not hasattr(values, "__len__") or len(values) != len(texts):
                function = getattr(self.function, "__name__", "eval_score_func")
                raise InputError(f"`{function}` must return one value for each of the {len(texts)} completions.")
            metrics[name] = fmean([float(value) for value in values if value is not None] or [math.nan])
        return metrics

    def _generate(self, engine: Engine, prompts: list[list[int]], max_new_tokens: int) -> list[str]:
        model = engine.model
        inputs = self.tokenizer.pad({"input_ids": prompts}, padding_side="left", return_tensors="pt").to(engine.device)
        with in_eval_mode(model), torch.autocast(engine.device.type, engine.autocast, enabled=bool(engine.autocast)):
            output = model.generate(
                **inputs,
                **GREEDY,
                max_new_tokens=max_new_tokens,
                pad_token_id=self.tokenizer.pad_token_id,
                synced_gpus=is_partitioned(model),
            )
        start = 0 if model.config.is_encoder_decoder else inputs["input_ids"].shape[1]
        return self.tokenizer.batch_decode(output[:, start:], skip_special_tokens=True)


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
