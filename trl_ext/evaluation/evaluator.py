"""From held-out rows to the measures of each."""

from statistics import fmean
from typing import Any

from trl_ext.errors import InputError, logger
from trl_ext.evaluation.cases import Case
from trl_ext.evaluation.config import EvalConfig
from trl_ext.evaluation.observing import Observer
from trl_ext.evaluation.scoring import Judge, Scorer, total
from trl_ext.evaluation.statistics import mean_of_known, pass_at
from trl_ext.generation.local_model import Answer, LocalModel
from trl_ext.rewards.llm_judge import LLMJudge
from trl_ext.rewards.lookup import BUILT_IN
from trl_ext.rewards.reward_set import RewardSet
from trl_ext.runtime import Runtime

Measured = dict[str, float | None]
Likelihoods = list[dict[str, float]]


class Evaluator:
    """Holds the base, the rewards and the judge, which serve for any number of models."""

    def __init__(self, base: Any, config: EvalConfig) -> None:
        self.config, trust = config, config.trust_remote_code
        self.base = None if base is None else Observer(self.load(base), config)
        runtime = Runtime(trust_remote_code=trust)
        self.scorer = Scorer(RewardSet(config.reward_funcs, runtime)) if config.reward_funcs else None
        self.judge = Judge(config.judge, config.judge_url, config.judge_key_env, runtime) if config.judge else None
        self.criteria = config.criteria or {}
        can_grade = self.judge and isinstance(self.judge.judge, LLMJudge)
        if self.criteria and not can_grade:
            raise InputError("`criteria` need a language model as the judge.")
        if self.judge and base is None and not self.criteria:
            if not can_grade:
                raise InputError("This judge only compares, so it needs a `base`. For scores, use `reward_funcs`.")
            self.criteria = {"quality": self.judge.judge.rubric}

    def load(self, model: Any) -> LocalModel:
        config = self.config
        if isinstance(model, LocalModel):
            return model
        return LocalModel(model, None, config.precision, config.trust_remote_code, config.generation_rows)

    def comparable_base(self, model: LocalModel) -> LocalModel | None:
        """The base, if its logits are for the same tokens."""
        if self.base is None:
            return None
        pair = model, self.base.model
        ours, theirs = ((it.encoder.options.vocabulary, it.tokenizer.get_vocab()) for it in pair)
        if ours != theirs:
            logger.info("The base has other tokens, so drift from it is not measured.")
            return None
        if model.encoder.media and self.base.model.encoder.media:  # it must make the same tokens of an image
            return LocalModel(self.base.model.model, model.encoder.media.processor, self.config.precision)
        return self.base.model

    def measure(self, model: Observer, cases: list[Case], answered: int, kl_base: LocalModel | None) -> list[Any]:
        """A result for each case. The first `answered` of them are answered too."""
        rows: list[dict[str, Any]] = [
            {"row": it.where, "prompt": it.values.get("prompt"), "reference": it.columns.get("answer")}
            | {"measures": {}, "base_measures": {}}
            for it in cases
        ]
        if cases[0].has_answers:
            ours = model.likelihoods(cases, kl_base)
            theirs = self.base.likelihoods(cases) if self.base else [None] * len(cases)
            for row, case, own, other in zip(rows, cases, ours, theirs, strict=True):
                row["measures"] |= likelihood_measures(case, own)
                if other:
                    row["measures"] |= _movement(case, own, other)
                    row["base_measures"] |= likelihood_measures(case, other)
                if kl_base:
                    row["measures"]["kl_from_base"] = sum(it["kl"] for it in own) / sum(it["tokens"] for it in own)
        if (some := cases[: max(0, answered)]) and "prompt" in cases[0].values:
            self._judge(some, rows, self._answer(model, some, rows))
        return rows

    @property
    def scores_may_change(self) -> bool:
        """Nobody can tell all that a user's function reads. A judge with an `identity` says what it depends on."""
        are_built_in = all(isinstance(it, str) and it in BUILT_IN for it in self.config.reward_funcs or ())
        return not are_built_in or (self.judge is not None and self.judge.identity() is None)

    def score_again(self, model: Observer, cases: list[Case], rows: list[dict[str, Any]]) -> None:
        """Brings the rewards in `rows` up to date. A known judge, who may be paid, is asked only of new answers."""
        before = list(map(_texts, rows))
        firsts = self._answer(model, cases, rows)
        if self.judge and (self.judge.identity() is None or list(map(_texts, rows)) != before):
            self._judge(cases, rows, firsts)

    def _answer(self, model: Observer, cases: list[Case], rows: list[dict[str, Any]]) -> dict[str, list[Answer]]:
        """Adds the answers of the model and the base to `rows`, with their rewards. Returns each one's first ones."""
        firsts = {}
        for side, observer in ({"": model} | ({"base_": self.base} if self.base else {})).items():
            groups = observer.answers(cases)
            firsts[side] = [group[0] for group in groups]
            scores = self.scorer(cases, groups) if self.scorer else [[[] for _ in group] for group in groups]
            for row, group, scored in zip(rows, groups, scores, strict=False):
                row[f"{side}answers"] = [
                    {"text": it.text, "tokens": len(it.tokens), "stop_reason": it.stop_reason, "reward": total(rewards)}
                    for it, rewards in zip(group, scored, strict=True)
                ]
                row[f"{side}measures"] |= {
                    "answer_tokens": fmean(len(it.tokens) for it in group),
                    "answers_cut": fmean(it.stop_reason == "length" for it in group),
                    **self._reward_measures(scored),
                }
        return firsts

    def _judge(self, cases: list[Case], rows: list[dict[str, Any]], firsts: dict[str, list[Answer]]) -> None:
        if not self.judge:
            return
        for side, answers in firsts.items():
            for name, rubric in self.criteria.items():
                for row, grade in zip(rows, self.judge.grades(cases, answers, rubric), strict=False):
                    row[f"{side}measures"][f"rubric/{name}"] = grade
        if self.base:
            for row, outcome in zip(rows, self.judge.outcomes(cases, firsts[""], firsts["base_"]), strict=False):
                row["measures"]["win_rate"] = outcome

    def _reward_measures(self, scored: list[list[float | None]]) -> Measured:
        if not self.scorer:
            return {}
        measures, names = {"reward": mean_of_known(list(map(total, scored)))}, self.scorer.rewards.names
        if len(names) > 1:
            measures |= {
                f"reward/{name}": mean_of_known([it[place] for it in scored]) for place, name in enumerate(names)
            }
        if not self.scorer.rewards.starts_with_model:  # its scores have no level that means right
            count, firsts = len(scored), [it[0] for it in scored if it[0] is not None]
            passed = sum(score >= self.config.pass_reward for score in firsts)
            for k in sorted({count, *(2**power for power in range(count.bit_length()))}):
                measures[f"pass@{k}"] = pass_at(k, passed, len(firsts)) if k <= len(firsts) else None
        return measures


def _texts(row: dict[str, Any]) -> list[str]:
    return [answer["text"] for side in ("answers", "base_answers") for answer in row.get(side, ())]


def likelihood_measures(case: Case, answers: Likelihoods) -> Measured:
    per_token = [it["logp"] / it["tokens"] for it in answers]
    if "chosen" not in case.values:
        nll = -sum(it["logp"] for it in answers) / sum(it["tokens"] for it in answers)
        return {"nll": nll} if case.values.get("label", True) else {}
    accuracy = _is_positive(answers[0]["logp"] - answers[1]["logp"])
    return {"accuracy": accuracy, "accuracy_per_token": _is_positive(per_token[0] - per_token[1]), "nll": -per_token[0]}


def _movement(case: Case, ours: Likelihoods, theirs: Likelihoods) -> Measured:
    gains = [own["logp"] - other["logp"] for own, other in zip(ours, theirs, strict=False)]
    if "chosen" in case.values:
        return {"accuracy_over_base": _is_positive(gains[0] - gains[1])}
    if "label" in case.values:
        return {"accuracy_over_base": _is_positive(sum(gains) if case.values["label"] else -sum(gains))}
    return {}


def _is_positive(margin: float) -> float:
    """A margin within rounding is a tie."""
    return 0.5 if abs(margin) < 1e-4 else float(margin > 0)
