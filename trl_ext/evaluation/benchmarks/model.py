"""Our engine as a model of lm-eval. Importing this registers it under the name `trl-ext`.

Texts are tokenised, cut and stopped as lm-eval's `hf` model does it, so that the scores are the same.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import lm_eval.models  # noqa: F401 (lm-eval lists its own models only while no other is registered)
import numpy as np
import torch
from jinja2 import TemplateError
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text, resolve_max_length
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from tqdm.auto import tqdm

from trl_ext.cache import Store
from trl_ext.engine import Request
from trl_ext.errors import InputError
from trl_ext.evaluation.config import EvalConfig
from trl_ext.generation.generation_kwargs import OF_GENERATE, GenerationKwargs
from trl_ext.generation.interface import Prompt, Sampling
from trl_ext.generation.local_model import LocalModel
from trl_ext.generation.processors import PROCESSORS
from trl_ext.sequences import TokenSequence, batched

CONTEXTS_AT_ONCE = 128  # results are saved after so many, and their common prefix is computed again for the next
# What transformers' `generate` takes from the model's own generation config, if the task does not set it.
FROM_THE_MODEL = ("top_k", "top_p", "min_p", "repetition_penalty", *PROCESSORS, *OF_GENERATE)
TOP_K_OF_GENERATE = 50

Tokens = tuple[int, ...]
Question = tuple[Tokens, tuple[Tokens, ...]]  # a context, and its continuations


@register_model("trl-ext")
class EngineLM(TemplateLM):
    """Computes a context once for all its choices, and a few-shot prompt once for the questions that share it.

    Args:
        pretrained: A name; the folder of a model, an adapter or a run; or a loaded model.
        max_length: Longer texts lose their beginning. None takes the model's context.
        batch_size: Answers that are generated at once. Likelihoods need none.
        seed: For tasks that sample their answers.
        store: Keeps results between runs. It must belong to this model alone.
    """

    def __init__(
        self,
        pretrained: Any,
        tokenizer: Any = None,
        precision: str = "mixed",
        max_length: int | None = None,
        batch_size: int | str = "auto",
        max_batch_size: int | None = None,
        device: str | None = None,
        trust_remote_code: bool = False,
        seed: int = 0,
        store: Store | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(pretrained, LocalModel):
            rows = (max_batch_size or EvalConfig.generation_rows) if "auto" in str(batch_size) else int(batch_size)
            EvalConfig(precision=precision, generation_rows=rows)  # checks them
            # lm-eval's command asks for CUDA by default, even where there is none.
            is_there = device and (not device.startswith("cuda") or torch.cuda.is_available())
            place = torch.device(device) if device and is_there else None
            pretrained = LocalModel(pretrained, tokenizer, precision, trust_remote_code, rows, place)
        self.local, self.tokenizer, self._device = pretrained, pretrained.tokenizer, pretrained.device
        if self.local.model.config.is_encoder_decoder:
            raise InputError(f"Benchmarks need a decoder-only model, and {self.local.name} is an encoder-decoder.")
        self.max_length = max_length or resolve_max_length(self.local.model.config, self.tokenizer)
        self.contexts_cut = 0
        self._seed, self._store = seed, store

    # Texts and tokens

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        return self.eot_token_id if self.tokenizer.bos_token_id is None else self.tokenizer.bos_token_id

    @property
    def tokenizer_name(self) -> str:
        return self.tokenizer.name_or_path.replace("/", "__")

    @cached_property
    def _prefix(self) -> str:
        return self.tokenizer.decode(self.prefix_token_id)

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        adds = not string.startswith(self._prefix) if add_special_tokens is None else add_special_tokens
        return self.tokenizer.encode(string, add_special_tokens=adds, verbose=False)

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        options = {"add_generation_prompt": add_generation_prompt, "continue_final_message": not add_generation_prompt}
        try:
            return self.tokenizer.apply_chat_template(chat_history, tokenize=False, **options)
        except TemplateError as error:
            raise InputError(
                f"The chat template of {self.local.name} refuses a task's messages: {error}. "
                "Leave out the system prompt, or `apply_chat_template`."
            ) from None

    # Likelihoods

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        pairs = [(tuple(context), tuple(continuation)) for _, context, continuation in requests]
        choices: dict[Tokens, dict[Tokens, None]] = defaultdict(dict)
        for context, continuation in pairs:
            if not 0 < len(continuation) <= self.max_length:
                raise InputError(
                    f"A task's answer has {len(continuation)} tokens, and must have 1 to {self.max_length}."
                )
            choices[context][continuation] = None
        questions = [(context, tuple(choices[context])) for context in sorted(choices)]  # neighbours share the most
        self.contexts_cut += sum(len(context) + max(map(len, own)) > self.max_length + 1 for context, own in questions)
        results = self._in_batches("Scoring", self.max_length, questions, CONTEXTS_AT_ONCE, self._score)
        found = {
            context: dict(zip(own, scores, strict=True))
            for (context, own), scores in zip(questions, results, strict=True)
        }
        return [tuple(found[context][continuation]) for context, continuation in pairs]

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        windows = [
            list(get_rolling_token_windows(self.tok_encode(request.args[0]), self.prefix_token_id, self.max_length, 1))
            for request in requests
        ]
        flat = [(None, *make_disjoint_window(window)) for own in windows for window in own]
        scores = iter(self._loglikelihood_tokens(flat))
        return [sum(next(scores)[0] for _ in own) for own in windows]

    def _score(self, questions: list[Question]) -> list[Any]:
        """For each continuation, its log-probability and whether greedy decoding would write it."""

        def sequence(context: Tokens, continuation: Tokens) -> TokenSequence:
            tokens = (context + continuation)[-self.max_length - 1 :]  # the last token is only predicted
            return TokenSequence.of(tokens, np.arange(len(tokens)) >= len(tokens) - len(continuation))

        groups = [[sequence(context, continuation) for continuation in own] for context, own in questions]
        rows = self.local.engine.score_groups(groups, Request(stats=True))
        scores = ((row.logps.sum().item(), bool(row.is_top1.all())) for row in rows)
        return [[next(scores) for _ in group] for group in groups]

    # Generation

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        by_settings: dict[str, list[int]] = defaultdict(list)
        for index, request in enumerate(requests):
            by_settings[repr(request.args[1])].append(index)
        texts: dict[int, str] = {}
        for indices in by_settings.values():
            contexts = [requests[index].args[0] for index in indices]
            texts |= zip(indices, self._generate(contexts, requests[indices[0]].args[1]), strict=True)
        return [texts[index] for index in range(len(requests))]

    def _generate(self, contexts: list[str], settings: dict[str, Any]) -> list[str]:
        sampling, most_new = self._sampling(settings)
        if (room := self.max_length - most_new) <= 0:
            raise InputError(f"A task asks for answers of {most_new} tokens, and the context has {self.max_length}.")
        prompts, repeats = [], Counter[Tokens]()
        for context in contexts:
            has_bos = self.tokenizer.bos_token and context.startswith(self.tokenizer.bos_token)
            tokens = tuple(self.tok_encode(context, add_special_tokens=not has_bos)) or (self.prefix_token_id,)
            self.contexts_cut += len(tokens) > room
            repeats[tokens] += 1  # a task that samples several answers asks several times
            prompts.append(Prompt(tokens[-room:], hash((self._seed, tokens, repeats[tokens])) % 2**63, most_new))

        def answer(batch: list[Prompt]) -> list[str]:
            answers = (completion.tokens for completion in self.local.generator.generate(batch, sampling))
            texts = (self.tokenizer.decode(tokens, skip_special_tokens=True) for tokens in answers)
            return [postprocess_generated_text(text, list(sampling.stop_strings), None) for text in texts]

        with self.local.generator.serving(self.local.model, 0):  # which keeps a common prefix between batches
            return self._in_batches("Answering", (sampling, sampling.extras), prompts, self.local.batch_size, answer)

    def _sampling(self, settings: dict[str, Any]) -> tuple[Sampling, int]:
        """How to decode for a task's `generation_kwargs`, and the most tokens in an answer."""
        asked = dict(normalize_gen_kwargs(settings))
        stops, most_new = (*asked.pop("until"), self.tokenizer.eos_token), asked.pop("max_gen_toks")
        own = self.local.model.generation_config.to_diff_dict()
        defaults = {"top_k": TOP_K_OF_GENERATE} | {name: own[name] for name in FROM_THE_MODEL if name in own}
        kwargs = GenerationKwargs.read({"temperature": 0.0} | defaults | asked, for_vllm=False)
        options: dict[str, Any] = kwargs.options | {"stop_strings": tuple(filter(None, stops))}
        return kwargs.applied_to(Sampling(**options, stop_tokens=self.local.stop_tokens(is_chat=False))), most_new

    def _in_batches(
        self, label: str, settings: Any, items: Sequence[Any], size: int, compute: Callable[[list[Any]], list[Any]]
    ) -> list[Any]:
        """The result for each item. Those that the store holds for the same `settings` are not computed again."""
        keys = [ascii((settings, item)).encode() for item in items] if self._store else []
        stored = self._store.get(keys) if self._store else [None] * len(items)
        results = [found and json.loads(found) for found in stored]
        missing = [index for index, found in enumerate(stored) if found is None]
        with tqdm(desc=label, total=len(items), initial=len(items) - len(missing), unit=" prompts", delay=1) as bar:
            for batch in batched(missing, size):
                for index, result in zip(batch, compute([items[index] for index in batch]), strict=True):
                    results[index] = result
                if self._store:
                    self._store.put([keys[it] for it in batch], [json.dumps(results[it]).encode() for it in batch])
                bar.update(len(batch))
        return results
