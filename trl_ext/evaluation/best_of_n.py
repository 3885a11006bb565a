"""Sample several answers to each prompt, and keep the best."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from trl_ext.data.convert import new_file, write_rows
from trl_ext.data.problems import count_rows
from trl_ext.errors import InputError, logger
from trl_ext.evaluation.cases import Case, read_prompts
from trl_ext.evaluation.scoring import Scorer, total
from trl_ext.generation.interface import Sampling
from trl_ext.generation.local_model import LocalModel
from trl_ext.rewards.reward_set import RewardSet
from trl_ext.runtime import Runtime
from trl_ext.sequences import batched

Ranked = list[dict[str, Any]]


class BestOfN:
    """Samples `n` answers to each prompt, and ranks them by reward.

    The `prompts` of each method are a data set, whose other columns go to the rewards, or a list of questions or
    conversations.

    Args:
        model: A name, a folder, or a loaded model.
        reward_funcs: One or several of anything that `GRPOTrainer` takes. They add up.
        processing_class: The tokenizer, if it is not the one saved with the model.
        batch_size: Answers generated at once.
    """

    def __init__(
        self,
        model: Any,
        reward_funcs: Any,
        n: int = 8,
        *,
        processing_class: Any = None,
        max_new_tokens: int = 256,
        temperature: float = 1.0,
        top_p: float = 1.0,
        seed: int = 0,
        batch_size: int = 64,
    ) -> None:
        if min(n, max_new_tokens, batch_size, temperature) <= 0 or not 0 < top_p <= 1:
            raise InputError(
                "`n`, `max_new_tokens`, `batch_size` and `temperature` must be positive, and `top_p` in (0, 1]."
            )
        self._model = LocalModel(model, processing_class, batch_size=batch_size)
        self._scorer = Scorer(RewardSet(reward_funcs if isinstance(reward_funcs, list) else [reward_funcs], Runtime()))
        self._n, self._max_new_tokens, self._seed = n, max_new_tokens, seed
        self._sampling = Sampling(temperature, top_p)

    def __call__(self, prompts: Any) -> list[str | None]:
        """The best answer to each prompt, or None where no reward gave a score."""
        return [best["text"] if best["reward"] is not None else None for best, *_ in self.rank(prompts)]

    def rank(self, prompts: Any) -> list[Ranked]:
        """All answers to each prompt, best first, each with its `text`, `reward` and `stop_reason`."""
        return [ranked for _, ranked in self._sample(prompts)]

    def write(
        self,
        prompts: Any,
        path: str | Path,
        task: str = "sft",
        min_reward: float | None = None,
        overwrite: bool = False,
    ) -> int:
        """Write JSONL, and return its number of rows. Answers that were cut short are never written as the best.

        Args:
            task: `sft` for the best answer, or `preference` for the best against the worst.
            min_reward: Leave out a prompt whose best answer has less.
            overwrite: Replace a file that is already at `path`.
        """
        if task not in ("sft", "preference"):
            raise InputError(f"`task` must be sft or preference, not {task!r}.")
        if Path(path).exists() and not overwrite:
            raise InputError(f"{path} already exists. Choose another path, or pass `overwrite=True`.")
        left_out = []

        def rows() -> Iterator[dict[str, Any]]:
            for case, ranked in self._sample(prompts):
                scored = [answer for answer in ranked if answer["reward"] is not None]
                best = next(
                    (answer for answer in scored if answer["stop_reason"] == "stop" and answer["text"].strip()), None
                )
                worst = next((answer for answer in reversed(scored) if answer["text"].strip()), None)
                row: dict[str, Any] = {
                    name: case.values[name]
                    for name in ("prompt", "tools", "chat_template_kwargs")
                    if name in case.values
                }
                if not (best and worst) or (min_reward is not None and best["reward"] < min_reward):
                    left_out.append(f"{case.where} has no whole answer that is good enough")
                elif task == "sft":
                    yield row | {"completion": self._as_completion(case, best["text"])}
                elif best["reward"] > worst["reward"] and best["text"] != worst["text"]:
                    for side, answer in (("chosen", best), ("rejected", worst)):
                        row |= {side: self._as_completion(case, answer["text"]), f"score_{side}": answer["reward"]}
                    yield row
                else:
                    left_out.append(f"{case.where} has no worse answer to pair its best with")

        with new_file(Path(path)) as file:
            written = write_rows(file, rows())
        if left_out:
            logger.warning(f"Left out {count_rows(len(left_out))}: {'; '.join(left_out[:10])}.")
        return written

    def _as_completion(self, case: Case, text: str) -> Any:
        return text if isinstance(case.values["prompt"], str) else [self._model.text.message(text)]

    def _sample(self, prompts: Any) -> Iterator[tuple[Case, Ranked]]:
        cases = read_prompts(prompts, self._model.encoder)
        prompts_per_batch = max(1, self._model.batch_size // self._n)
        for batch in batched(tqdm(cases, "Sampling", delay=1), prompts_per_batch):
            rows = [case.values for case in batch]
            groups = self._model.sample(rows, self._n, self._sampling, self._max_new_tokens, self._seed)
            for case, group, scores in zip(batch, groups, self._scorer(batch, groups), strict=True):
                ranked: Ranked = [
                    {"text": answer.text, "reward": total(rewards), "stop_reason": answer.stop_reason}
                    for answer, rewards in zip(group, scores, strict=True)
                ]
                yield case, sorted(ranked, key=lambda answer: (answer["reward"] is None, -(answer["reward"] or 0)))
