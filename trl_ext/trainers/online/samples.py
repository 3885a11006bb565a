"""Show a run's completions with what they earned: in its folder, in the console and in the trackers."""

import math
from typing import Any, NamedTuple

from trl_ext.data.media_rows import for_a_file
from trl_ext.data.messages import media_of
from trl_ext.errors import logger
from trl_ext.runs.record import HELD_OUT_SAMPLES
from trl_ext.trainers import tables
from trl_ext.trainers.online.groups import Group
from trl_ext.trainers.run.lifecycle import Run

TRAINING, EVALUATION = "completions", "eval_completions"  # the titles of the tables


class _Unshown(NamedTuple):
    step: int
    groups: list[Group]


class SampleLog:
    """The files get every round and evaluation. The tables are of the latest, each time that the trainer logs."""

    def __init__(self, run: Run, reward_names: list[str]) -> None:
        self._run, self._args, self._names = run, run.args, reward_names
        self._unshown: dict[str, _Unshown] = {}
        self.held_out_set = "eval"  # as its metrics' names begin

    def add_round(self, batches: list[list[Group]]) -> None:
        """`batches` has the groups of each batch of prompts, with those that dynamic sampling has replaced."""
        step, groups = self._run.step + 1, [group for batch in batches for group in batch]
        if self._run.record:
            kept = groups if self._args.log_completions else [batch[0] for batch in batches if batch]
            self._run.record.add_samples(self._samples(kept, step))
        if groups:
            self._unshown[TRAINING] = _Unshown(step, groups)

    def add_evaluation(self, groups: list[Group]) -> None:
        """Only the first batch is shown, so that each evaluation shows the same prompts."""
        self.save_held_out(groups)
        if groups:
            self._unshown.setdefault(EVALUATION, _Unshown(self._run.step, groups))

    def save_held_out(self, batch: list[Group]) -> None:
        if self._run.record:
            kept = batch if self._args.log_completions else batch[:1]
            samples = [{"set": self.held_out_set} | sample for sample in self._samples(kept, self._run.step)]
            self._run.record.add_samples(samples, HELD_OUT_SAMPLES)

    def show(self) -> None:
        args, unshown, self._unshown = self._args, self._unshown, {}
        if not (self._run.trainer.is_world_process_zero() and (args.log_completions or args.num_completions_to_print)):
            return
        for title, (step, groups) in unshown.items():
            rows = list(map(_flat, self._samples(groups, step)))
            count = len(groups[0].episodes) if args.num_completions_to_print is None else args.num_completions_to_print
            if shown := rows[:count]:
                what = f"{len(shown)} of {len(rows)} {title.replace('_', ' ')}"
                logger.info(f"Step {step}, {what}:\n{tables.for_console(shown)}\n")
            if args.log_completions:
                self._send(title, rows, groups)

    def _send(self, title: str, rows: list[tables.TableRow], groups: list[Group]) -> None:
        prompts = [episode.fields["prompt"] for group in groups for episode in group.episodes]
        images = [[item for item in media_of(prompt) if item.kind == "image"] for prompt in prompts]
        places = list(range(len(rows)))
        if self._args.log_unique_prompts:
            places = sorted({(rows[place]["prompt"], *images[place]): place for place in reversed(places)}.values())
        shown_images = [images[place] for place in places] if self._args.log_multimodal else None
        tables.send(self._run.trainer, title, [rows[place] for place in places], shown_images)

    def _samples(self, groups: list[Group], step: int) -> list[dict[str, Any]]:
        return [
            {
                "step": step,
                "row": group.example.row,
                "prompt": for_a_file({"prompt": episode.fields["prompt"]}, with_bytes=False)["prompt"],
                "completion": episode.completion,
                **({"answer": episode.fields["answer"]} if "answer" in episode.fields else {}),
                "stop_reason": episode.stop_reason,
                "reward": float(group.rewards[number]),
                "rewards": dict(zip(self._names, group.scores[number].tolist(), strict=True)),
                "advantage": None if group.advantages is None else float(group.advantages[number]),
                **({"extra": group.extras[number]} if group.extras[number] else {}),
            }
            for group in groups
            for number, episode in enumerate(group.episodes)
        ]


def _flat(sample: dict[str, Any]) -> tables.TableRow:
    """One column for each reward and extra value. What a method does not have gets none."""
    row = {"step": sample["step"], "row": sample["row"]}
    row |= {name: tables.as_text(sample[name]) for name in ("prompt", "completion")}
    rewards = sample["rewards"] | ({"total": sample["reward"]} if len(sample["rewards"]) > 1 else {})
    last = {"advantage": sample["advantage"]} if sample["advantage"] is not None else {}
    last["stop_reason"] = sample["stop_reason"]
    for kind, values in (("rewards", rewards), ("extra", sample.get("extra", {}))):
        for name, value in values.items():
            is_missing = isinstance(value, float) and math.isnan(value)
            row[f"{kind}/{name}" if name in row or name in last else name] = None if is_missing else value
    return row | last
