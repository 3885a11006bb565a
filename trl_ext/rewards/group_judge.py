"""Make a reward of a judge that compares completions."""

import inspect
import random
import reprlib
from itertools import combinations
from statistics import fmean
from typing import Any, Literal

from trl_ext.errors import InputError
from trl_ext.generation.event_loop import in_event_loop
from trl_ext.rewards.calling import Scores, name_of, plain, rows_by
from trl_ext.rewards.texts import Text, for_judges, transcript


class JudgeReward:
    """A completion's score is the share of its group's other completions that it beats.

    Args:
        judge: A function, or an object with the method `judge`, of a list of prompts and a list of texts for each.
            For each prompt it gives its verdict, or None or -1 if it has none. It may be async.
        kind: A `pairwise` judge gets each pair of a group, and gives the winner's index. A `ranking` judge gets the
            whole group, and gives its indices, best first.
        seed: For the order in which the texts are shown, which is shuffled against position bias.
    """

    reads_text_only = True

    def __init__(self, judge: Any, kind: Literal["pairwise", "ranking"] = "pairwise", seed: int = 0) -> None:
        if kind not in ("pairwise", "ranking"):
            raise InputError(f"A judge's `kind` is `pairwise` or `ranking`, not {kind!r}.")
        self.__name__ = name_of(judge)
        self._judge, self._is_pairwise, self._seed = getattr(judge, "judge", judge), kind == "pairwise", seed
        if not callable(self._judge):
            raise InputError(f"A judge is a function or has the method `judge`, unlike {reprlib.repr(judge)}.")

    def __call__(
        self,
        prompts: list[Text],
        completions: list[Text],
        groups: list[int] | None = None,
        trainer_state: Any = None,
        prompt_texts: list[str] | None = None,
        **_: Any,
    ) -> Scores:
        questions, texts = list(map(transcript, prompts)), for_judges(completions, prompt_texts)
        members = list(rows_by(groups or questions).values())
        comparisons: list[list[int]] = []
        for rows in members:
            # Seeded by content, so that neither the split into processes nor a resume changes the order.
            step = getattr(trainer_state, "global_step", 0)
            rng = random.Random(ascii([self._seed, step, questions[rows[0]], [texts[row] for row in rows]]))
            for candidates in combinations(rows, 2 if self._is_pairwise else len(rows)):
                if len({texts[row] for row in candidates}) > 1:
                    comparisons.append(rng.sample(candidates, len(candidates)))
        results: list[list[float]] = [[] for _ in texts]
        for comparison, verdict in zip(comparisons, self._verdicts(comparisons, questions, texts), strict=True):
            for winner, loser in combinations(
                [comparison[index] for index in self._order(verdict, len(comparison))], 2
            ):
                if texts[winner] != texts[loser]:
                    results[winner].append(1.0)
                    results[loser].append(0.0)
        scores: dict[int, float] = {}
        for rows in members:
            # Equal texts draw, and share one score: any gap between them would be the judge's noise.
            for positions in rows_by([texts[row] for row in rows]).values():
                duplicates = [rows[position] for position in positions]
                outcomes = [outcome for row in duplicates for outcome in results[row]]
                are_all_equal = len(rows) > 1 and len(duplicates) == len(rows)
                if outcomes or are_all_equal:
                    draws = [0.5] * (len(duplicates) * (len(duplicates) - 1))
                    scores |= dict.fromkeys(duplicates, fmean(outcomes + draws))
        return list(map(scores.get, range(len(texts))))

    def _verdicts(self, comparisons: list[list[int]], questions: list[str], texts: list[str]) -> list[Any]:
        if not comparisons:
            return []
        shown = [[texts[row] for row in comparison] for comparison in comparisons]
        return ask_judge(self._judge, [questions[comparison[0]] for comparison in comparisons], shown)

    def _order(self, verdict: Any, count: int) -> list[int]:
        """Turn a verdict into indices, best first. Without a verdict the list is empty."""
        if verdict is None or verdict == -1:
            return []
        if self._is_pairwise and verdict in (0, 1):
            return [int(verdict), 1 - int(verdict)]
        if not self._is_pairwise and isinstance(verdict, list | tuple) and sorted(verdict) == list(range(count)):
            return list(map(int, verdict))
        wanted = "0 or 1" if self._is_pairwise else f"each index below {count} once"
        raise InputError(f"The judge's verdict is {reprlib.repr(verdict)}, and must be {wanted}. Is its `kind` right?")


def ask_judge(judge: Any, prompts: list[str], completions: list[list[str]]) -> list[Any]:
    verdicts = judge(prompts, completions)
    verdicts = list(in_event_loop(verdicts).result() if inspect.isawaitable(verdicts) else verdicts)
    if len(verdicts) != len(prompts):
        raise InputError(f"The judge gave {len(verdicts)} verdicts for {len(prompts)} prompts.")
    return list(map(plain, verdicts))
