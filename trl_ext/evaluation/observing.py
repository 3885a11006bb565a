"""What a model does with held-out rows: how likely it finds their answers, and what it answers itself."""

import json
from collections.abc import Callable
from dataclasses import asdict
from functools import cached_property
from typing import Any

from trl_ext import __version__
from trl_ext.cache import Store
from trl_ext.data.encoding import EncodedRow
from trl_ext.data.prepared import TOKENS_VERSION, describe_encoder
from trl_ext.engine import Divergence, Request, Teacher
from trl_ext.evaluation.cases import Case
from trl_ext.evaluation.config import EvalConfig
from trl_ext.generation.interface import Sampling
from trl_ext.generation.local_model import Answer, LocalModel
from trl_ext.models import weights


class Observer:
    """Runs one model on held-out rows.

    Results are cached on disk, so a base is run once for all the models that were trained from it, and answers can be
    scored again without generating them again.
    """

    def __init__(self, model: LocalModel, config: EvalConfig) -> None:
        self.model, self._config = model, config

    @cached_property
    def hash_of_weights(self) -> str:
        return weights.fingerprint(self.model.model)

    @cached_property
    def fingerprint(self) -> str:
        model = self.model
        facts = self.hash_of_weights, weights.settings(model.model), model.precision, model.device.type
        tokens = TOKENS_VERSION, describe_encoder(model.encoder), model.stop_tokens(is_chat=False)
        return str([__version__, *facts, *tokens])

    def likelihoods(self, cases: list[Case], base: LocalModel | None = None) -> list[list[dict[str, float]]]:
        """For each answer of each case: its log-probability, its tokens, and their KL divergence from `base`."""
        if base:
            return self._likelihoods(cases, base)
        return self._cached("likelihoods", cases, lambda batch: self._likelihoods(batch, None))

    def answers(self, cases: list[Case]) -> list[list[Answer]]:
        config = self._config
        settings = config.samples, Sampling(config.temperature), config.max_new_tokens, config.sampling_seed

        def sample(batch: list[Case]) -> list[Any]:
            return [list(map(asdict, group)) for group in self.model.sample([case.values for case in batch], *settings)]

        return [[Answer(**answer) for answer in group] for group in self._cached(str(settings), cases, sample)]

    def _likelihoods(self, cases: list[Case], base: LocalModel | None) -> list[Any]:
        encoded = self.model.encoder.encode([case.values for case in cases])
        groups = [row.sequences for row in encoded if isinstance(row, EncodedRow)]
        teacher = Teacher(base.engine, Divergence("reverse_kl")) if base else None
        found = (
            {"logp": row.logps.sum().item(), "tokens": len(row.logps), "kl": row.divergences.clamp(min=0).sum().item()}
            for row in self.model.engine.score_groups(groups, Request(teacher=teacher))
        )
        return [[next(found) for _ in group] for group in groups]

    def _cached(self, what: str, cases: list[Case], compute: Callable[[list[Case]], list[Any]]) -> list[Any]:
        store, keys = Store("evaluation", self.fingerprint), [ascii((what, case.values)).encode() for case in cases]
        if missing := [index for index, found in enumerate(store.get(keys)) if found is None]:
            results = compute([cases[index] for index in missing])
            store.put([keys[index] for index in missing], [json.dumps(result).encode() for result in results])
        return [json.loads(found or b"") for found in store.get(keys)]
