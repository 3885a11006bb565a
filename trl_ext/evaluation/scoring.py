"""Rewards and judges, on answers that were made outside training."""

import math
from typing import Any

from transformers import AutoConfig

from trl_ext.data.media_rows import row_media
from trl_ext.errors import InputError
from trl_ext.evaluation.cases import Case
from trl_ext.functions import load_function, names_function
from trl_ext.generation.local_model import Answer
from trl_ext.models import loading
from trl_ext.rewards.calling import Scores, warn_of_unseen_media
from trl_ext.rewards.group_judge import ask_judge
from trl_ext.rewards.llm_judge import LLMJudge
from trl_ext.rewards.lookup import BUILT_IN
from trl_ext.rewards.reward_set import RewardSet
from trl_ext.rewards.texts import for_judges, transcript
from trl_ext.runtime import Runtime

OUTSIDE_TRAINING: dict[str, Any] = {"trainer_state": None, "log_extra": lambda *_: None, "log_metric": lambda *_: None}


class Scorer:
    """Scores generated answers with a `RewardSet`, giving the rewards the same arguments as in training."""

    def __init__(self, rewards: RewardSet) -> None:
        self.rewards = rewards

    def __call__(self, cases: list[Case], groups: list[list[Answer]]) -> list[list[Scores]]:
        """For each case and each of its answers, the score of each reward."""
        flat = [(number, cases[number], answer) for number, group in enumerate(groups) for answer in group]
        names = sorted({name for case in cases for name in case.columns})
        table = self.rewards(
            [case.values["prompt"] for _, case, _ in flat],
            [case.as_completion(answer.text) for _, case, answer in flat],
            [answer.tokens for *_, answer in flat],
            {name: [case.columns.get(name) for _, case, _ in flat] for name in names},
            groups=[number for number, *_ in flat],
            stop_reasons=[answer.stop_reason for *_, answer in flat],
            prompt_texts=[answer.prompt_text for *_, answer in flat],
            **OUTSIDE_TRAINING,
        )
        rows = ([None if math.isnan(score) else score for score in row] for row in table.tolist())
        return [[next(rows) for _ in group] for group in groups]


def total(scores: Scores) -> float | None:
    """The sum of the rewards that apply, or `None` if none does."""
    known = [score for score in scores if score is not None]
    return sum(known) if known else None


class Judge:
    """Says which of two answers is the better.

    Args:
        judge: An object with the method `judge`, such as an `LLMJudge`; or any reward; or the name of either.
        runtime, timeout, template_options: For a judge that is a reward, as in `RewardSet`.
    """

    def __init__(
        self,
        judge: Any,
        url: str | None = None,
        key_env: str | None = None,
        runtime: Runtime | None = None,
        timeout: float | None = None,
        template_options: dict[str, Any] | None = None,
    ) -> None:
        runtime = runtime or Runtime()
        if isinstance(judge, str) and not url and names_function(judge):
            judge = load_function(judge)
        elif isinstance(judge, str) and (url or not (judge in BUILT_IN or _is_reward_model(judge, runtime))):
            judge = LLMJudge(judge, url, api_key_env=key_env)
        self.judge = judge
        self._scorer = None
        if not hasattr(judge, "judge"):
            self._scorer = Scorer(RewardSet([judge], runtime, timeout=timeout, template_options=template_options))

    def identity(self) -> Any:
        """What the judge's verdicts depend on, or `None` if that is not known."""
        return self.judge.identity() if hasattr(self.judge, "identity") else None

    def why_unreadable(self) -> str | None:
        """What was wrong with a language model's first reply that gave no verdict."""
        return getattr(self.judge, "first_fault", None)

    def outcomes(self, cases: list[Case], ours: list[Answer], theirs: list[Answer]) -> Scores:
        """1 for a win, 0 for a loss, 0.5 for a tie, and None where the judge gave no verdict."""
        open_rows = [row for row in range(len(cases)) if ours[row].text != theirs[row].text]
        pairs, asked = [[ours[row], theirs[row]] for row in open_rows], [cases[row] for row in open_rows]
        decided = dict(zip(open_rows, self._decide(asked, pairs) if pairs else [], strict=True))
        return [decided.get(row, 0.5) for row in range(len(cases))]

    def grades(self, cases: list[Case], answers: list[Answer], rubric: str) -> Scores:
        _warn_if_media(cases)
        prompts = [case.values["prompt"] for case in cases]
        references = [case.columns.get("answer") for case in cases]
        return self.judge.grade(prompts, _texts_for_judge(answers), references, rubric)

    def _decide(self, cases: list[Case], pairs: list[list[Answer]]) -> Scores:
        if self._scorer:
            scores = [(first[0], second[0]) for first, second in self._scorer(cases, pairs)]
            return [_outcome(ours, theirs) for ours, theirs in scores]
        _warn_if_media(cases)
        # Ask about each pair in both orders. A judge that goes by position contradicts itself, which counts as a tie.
        prompts, texts = [transcript(case.values["prompt"]) for case in cases] * 2, list(map(_texts_for_judge, pairs))
        texts += [pair[::-1] for pair in texts]
        if isinstance(self.judge, LLMJudge):
            verdicts = self.judge.judge(prompts, texts, [case.columns.get("answer") for case in cases] * 2)
        else:
            verdicts = ask_judge(self.judge.judge, prompts, texts)
        if odd := [verdict for verdict in verdicts if verdict not in (0, 1, -1, None)]:
            raise InputError(f"The judge's verdict is {odd[0]!r:.40}, and must be 0, 1, or None for none.")
        # A verdict is the index of the better answer. Ours is at 0 in the first order, and at 1 in the second.
        both = zip(verdicts[: len(pairs)], verdicts[len(pairs) :], strict=True)
        return [None if a in (None, -1) or b in (None, -1) else (1 - a + b) / 2 for a, b in both]


def _outcome(ours: float | None, theirs: float | None) -> float | None:
    if ours is None or theirs is None:
        return None
    if ours == theirs:
        return 0.5
    return 1.0 if ours > theirs else 0.0


def _texts_for_judge(answers: list[Answer]) -> list[str]:
    return for_judges([answer.text for answer in answers], [answer.prompt_text for answer in answers])


def _is_reward_model(name: str, runtime: Runtime) -> bool:
    with loading.explaining("a judge", name):
        if adapter := loading.adapter_in(name):
            return adapter.task_type == "SEQ_CLS"
        return loading.is_classifier(AutoConfig.from_pretrained(name, trust_remote_code=runtime.trust_remote_code))


def _warn_if_media(cases: list[Case]) -> None:
    if any(row_media(case.values) for case in cases):
        warn_of_unseen_media("judge")
