"""What a model does with held-out rows: how likely it finds their answers, and what it answers itself."""

import json
from collections.abc import Callable
from dataclasses import asdict
from functools import cached_property
from typing import Any

from torch import Tensor

from trl_ext.cache import Store
from trl_ext.data.encoding import EncodedRow
from trl_ext.engine import Request
from trl_ext.engine.request import Teacher
from trl_ext.evaluation.cases import Case
from trl_ext.evaluation.config import EvalConfig
from trl_ext.generation.interface import Sampling
from trl_ext.generation.local_model import Answer, LocalModel
from trl_ext.models import weights


class Observer:
    """With `is_cached`, results are kept on disk, so that a base model is run once for all its offspring."""

    def __init__(self, model: LocalModel, config: EvalConfig, is_cached: bool = False) -> None:
        self.model, self._config, self._is_cached = model, config, is_cached

    @cached_property
    def fingerprint(self) -> str:
        model = self.model
        facts = weights.fingerprint(model.model), weights.settings(model.model), model.precision, model.device.type
        media = [model.encoder.media.identity()] if model.encoder.media else []
        return str([*facts, model.tokenizer.chat_template, model.stop_tokens(is_chat=False), *media])

    def likelihoods(self, cases: list[Case], base: LocalModel | None = None) -> list[list[dict[str, float]]]:
        """For each answer of each case: its log-probability, its tokens, and their KL divergence from `base`."""
        return self._cached("likelihoods", cases, lambda some: self._likelihoods(some, base))

    def answers(self, cases: list[Case]) -> list[list[Answer]]:
        config = self._config
        settings = config.samples, Sampling(config.temperature), config.max_new_tokens, config.sampling_seed

        def sample(some: list[Case]) -> list[Any]:
            return [list(map(asdict, group)) for group in self.model.sample([it.values for it in some], *settings)]

        return [[Answer(**answer) for answer in group] for group in self._cached(str(settings), cases, sample)]

    def _likelihoods(self, cases: list[Case], base: LocalModel | None) -> list[Any]:
        encoded = self.model.encoder.encode([case.values for case in cases])
        groups = [row.sequences for row in encoded if isinstance(row, EncodedRow)]
        scores = self.model.engine.score_groups(groups, Request(teacher=Teacher(base.engine, _kl) if base else None))
        found = (
            {"logp": it.logps.sum().item(), "tokens": len(it.logps), "kl": it.divergences.sum().item()} for it in scores
        )
        return [[next(found) for _ in group] for group in groups]

    def _cached(self, what: str, cases: list[Case], compute: Callable[[list[Case]], list[Any]]) -> list[Any]:
        if not (self._is_cached and cases):
            return compute(cases) if cases else []
        store, keys = Store("evaluation", self.fingerprint), [ascii((what, case.values)).encode() for case in cases]
        if missing := [place for place, found in enumerate(store.get(keys)) if found is None]:
            results = compute([cases[place] for place in missing])
            store.put([keys[place] for place in missing], [json.dumps(result).encode() for result in results])
        return [json.loads(found or b"") for found in store.get(keys)]


def _kl(logits: Tensor, base_logits: Tensor) -> Tensor:
    logps = logits.log_softmax(-1)
    return (logps.exp() * (logps - base_logits.log_softmax(-1))).sum(-1).clamp(min=0)
