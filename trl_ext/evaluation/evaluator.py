"""From held-out rows to the measures of each."""

from copy import copy
from statistics import fmean
from typing import Any

from trl_ext.data.tokenised import is_pair
from trl_ext.errors import InputError, logger
from trl_ext.evaluation.cases import Case, holds_calls, read_cases
from trl_ext.evaluation.config import EvalConfig
from trl_ext.evaluation.observing import Observer
from trl_ext.evaluation.scoring import Judge, Scorer, total
from trl_ext.evaluation.statistics import mean_of_known, pass_at
from trl_ext.evaluation.tool_calls import call_measures, good_turns, replay
from trl_ext.generation.local_model import Answer, LocalModel
from trl_ext.rewards.llm_judge import LLMJudge
from trl_ext.rewards.lookup import BUILT_IN
from trl_ext.rewards.reward_set import RewardSet
from trl_ext.runs.trained_rows import TrainedRows
from trl_ext.runtime import Runtime

Measured = dict[str, float | None]
Likelihoods = list[dict[str, float]]


class Evaluator:
    """Holds the base, the rewards and the judge, which serve for any number of models."""

    keeps_rows = True  # whether a repeated evaluation may go on from the stored rows
    prompts_name_tasks = True  # whether a row is held out if its prompt was not trained on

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
        """The base model, if it has the same vocabulary as `model`, so that KL divergence is defined."""
        if self.base is None:
            return None
        ours, theirs = (
            (each.encoder.options.vocabulary, each.tokenizer.get_vocab()) for each in (model, self.base.model)
        )
        if ours != theirs:
            logger.info("The base has other tokens, so drift from it is not measured.")
            return None
        if model.encoder.media and self.base.model.encoder.media:
            # Use the model's processor for the base too, so that both turn an image into the same tokens.
            return LocalModel(self.base.model.model, model.encoder.media.processor, self.config.precision)
        return self.base.model

    def lend_template(self, model: LocalModel, dataset: Any, task: str | None) -> None:
        """Give the base the model's chat template, if only that one can show the data's tool calls."""
        if self.base is None or self.base.model.tokenizer.chat_template == model.tokenizer.chat_template:
            return
        if holds_calls(dataset, task):
            self._lend_template_for_calls(model)

    def read(
        self, dataset: Any, models: list[LocalModel], task: str | None, trained: TrainedRows, system_prompt: str | None
    ) -> tuple[list[Case], int]:
        """The cases to measure, and how many rows were left out because they are `trained`."""
        config, encoders = self.config, [model.encoder for model in models]
        cases, left_out = read_cases(
            dataset, encoders, task, config.max_rows, config.skip_bad_rows, trained, system_prompt
        )
        if config.needs_answers and "prompt" not in cases[0].values:
            raise InputError("Rewards and judges need prompts, and the data is plain text.")
        if config.score_tool_calls and not any(calls for case in cases for _, calls in good_turns(case)):
            raise InputError("`score_tool_calls` needs conversations with tool calls, and these rows have none.")
        if not (config.needs_answers or config.score_tool_calls or cases[0].has_answers):
            raise InputError(
                "The data has only prompts, so there is nothing to measure. Give `reward_funcs` or a `judge`."
            )
        return cases, left_out

    def _lend_template_for_calls(self, model: LocalModel) -> None:
        assert self.base
        base = self.base.model
        if not base.encoder.chat.lost_of_calls or model.encoder.chat.lost_of_calls:
            return
        if base.tokenizer.get_vocab() != model.tokenizer.get_vocab():
            raise InputError(
                "The base's chat template cannot show the data's tool calls, and the base lacks the tokens of the "
                "model's. Name another model to compare with as `base`."
            )
        logger.info("The base's chat template cannot show tool calls, so the base is measured with the model's.")
        self.base = Observer(copy(base), self.config)
        self.base.model.encoder = model.encoder

    def measure(self, model: Observer, cases: list[Case], answered: int, kl_base: LocalModel | None) -> list[Any]:
        """A row of results for each case. Answers are generated for the first `answered` cases only."""
        rows: list[dict[str, Any]] = [
            {
                "row": case.where,
                "prompt": case.values.get("prompt"),
                "reference": case.columns.get("answer"),
                "measures": {},
                "base_measures": {},
            }
            for case in cases
        ]
        if cases[0].has_answers:
            ours = model.likelihoods(cases, kl_base)
            theirs = self.base.likelihoods(cases) if self.base else [None] * len(cases)
            for row, case, own, other in zip(rows, cases, ours, theirs, strict=True):
                row["measures"] |= likelihood_measures(case, own)
                if other:
                    row["measures"] |= _measures_against_base(case, own, other)
                    row["base_measures"] |= likelihood_measures(case, other)
                if kl_base:
                    tokens = sum(answer["tokens"] for answer in own)
                    row["measures"]["kl_from_base"] = sum(answer["kl"] for answer in own) / tokens
        if self.config.score_tool_calls:
            for prefix, observer in self._by_prefix(model).items():
                for row, turns in zip(rows, replay(observer, cases), strict=True):
                    row[f"{prefix}tool_calls"] = [turn._asdict() for turn in turns]
                    row[f"{prefix}measures"] |= call_measures(turns)
        to_answer = cases[: max(0, answered)]
        if to_answer and "prompt" in cases[0].values:
            self._judge(to_answer, rows, self._answer(model, to_answer, rows))
        return rows

    @property
    def reward_names(self) -> list[str]:
        return list(self.scorer.rewards.names) if self.scorer else []

    @property
    def has_pass_level(self) -> bool:
        """A reward model's scores have no level that means "correct"."""
        return self.scorer is not None and not self.scorer.rewards.starts_with_model

    @property
    def scores_may_change(self) -> bool:
        """Whether stored answers must be scored again.

        A user's reward function may depend on anything. A judge's `identity` says what its verdicts depend on.
        """
        are_built_in = all(isinstance(reward, str) and reward in BUILT_IN for reward in self.config.reward_funcs or ())
        return not are_built_in or (self.judge is not None and self.judge.identity() is None)

    def score_again(self, model: Observer, cases: list[Case], rows: list[dict[str, Any]]) -> None:
        """Bring the scores in `rows` up to date.

        A judge with an `identity`, whose calls may cost money, is asked again only if the answers have changed.
        """
        before = list(map(_texts, rows))
        first_answers = self._answer(model, cases, rows)
        if self.judge and (self.judge.identity() is None or list(map(_texts, rows)) != before):
            self._judge(cases, rows, first_answers)

    def _by_prefix(self, model: Observer) -> dict[str, Observer]:
        """The model and any base, by the prefix of their keys in a row."""
        return {"": model, "base_": self.base} if self.base else {"": model}

    def _answer(self, model: Observer, cases: list[Case], rows: list[dict[str, Any]]) -> dict[str, list[Answer]]:
        """Add the answers of the model and of the base to `rows`, with their rewards.

        Returns each case's first answer, by the prefix of its keys.
        """
        first_answers = {}
        for prefix, observer in self._by_prefix(model).items():
            groups = observer.answers(cases)
            first_answers[prefix] = [group[0] for group in groups]
            scores = self.scorer(cases, groups) if self.scorer else [[[] for _ in group] for group in groups]
            for row, group, scored in zip(rows, groups, scores, strict=False):
                row[f"{prefix}answers"] = [
                    {
                        "text": answer.text,
                        "tokens": len(answer.tokens),
                        "stop_reason": answer.stop_reason,
                        "reward": total(rewards),
                    }
                    for answer, rewards in zip(group, scored, strict=True)
                ]
                row[f"{prefix}measures"] |= {
                    "answer_tokens": fmean(len(answer.tokens) for answer in group),
                    "answers_cut": fmean(answer.stop_reason == "length" for answer in group),
                    **self._reward_measures(scored),
                }
        return first_answers

    def _judge(self, cases: list[Case], rows: list[dict[str, Any]], first_answers: dict[str, list[Answer]]) -> None:
        if not self.judge:
            return
        for prefix, answers in first_answers.items():
            for name, rubric in self.criteria.items():
                for row, grade in zip(rows, self.judge.grades(cases, answers, rubric), strict=False):
                    row[f"{prefix}measures"][f"rubric/{name}"] = grade
        if self.base:
            for row, outcome in zip(
                rows, self.judge.outcomes(cases, first_answers[""], first_answers["base_"]), strict=False
            ):
                row["measures"]["win_rate"] = outcome

    def _reward_measures(self, scored: list[list[float | None]]) -> Measured:
        if not (names := self.reward_names):
            return {}
        measures = {"reward": mean_of_known(list(map(total, scored)))}
        if len(names) > 1:
            measures |= {
                f"reward/{name}": mean_of_known([rewards[column] for rewards in scored])
                for column, name in enumerate(names)
            }
        if self.has_pass_level:
            count, first_rewards = len(scored), [rewards[0] for rewards in scored if rewards[0] is not None]
            passed = sum(score >= self.config.pass_reward for score in first_rewards)
            powers_of_two = [2**power for power in range(count.bit_length())]
            for k in sorted({count, *powers_of_two}):
                measures[f"pass@{k}"] = pass_at(k, passed, len(first_rewards)) if k <= len(first_rewards) else None
        return measures


def _texts(row: dict[str, Any]) -> list[str]:
    return [answer["text"] for key in ("answers", "base_answers") for answer in row.get(key, ())]


def likelihood_measures(case: Case, answers: Likelihoods) -> Measured:
    per_token = [answer["logp"] / answer["tokens"] for answer in answers]
    if not is_pair(case.values):
        nll = -sum(answer["logp"] for answer in answers) / sum(answer["tokens"] for answer in answers)
        return {"nll": nll} if case.values.get("label", True) else {}
    accuracy = _is_positive(answers[0]["logp"] - answers[1]["logp"])
    return {"accuracy": accuracy, "accuracy_per_token": _is_positive(per_token[0] - per_token[1]), "nll": -per_token[0]}


def _measures_against_base(case: Case, ours: Likelihoods, theirs: Likelihoods) -> Measured:
    gains = [own["logp"] - other["logp"] for own, other in zip(ours, theirs, strict=False)]
    if is_pair(case.values):
        return {"accuracy_over_base": _is_positive(gains[0] - gains[1])}
    if "label" in case.values:
        return {"accuracy_over_base": _is_positive(sum(gains) if case.values["label"] else -sum(gains))}
    return {}


def _is_positive(margin: float) -> float:
    """1 for a positive margin and 0 for a negative one. A margin within rounding error is a tie, 0.5."""
    return 0.5 if abs(margin) < 1e-4 else float(margin > 0)
