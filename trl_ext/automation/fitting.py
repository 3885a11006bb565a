"""Fit a run to its data: which rows to hold out, how many steps to take, and at what rate."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby, islice
from math import ceil, sqrt
from pathlib import Path
from statistics import fmean
from typing import Any

from trl_ext.automation.planning import LORA_RATE_FACTOR
from trl_ext.data.examples import ReadRows
from trl_ext.data.holdout import held_out_prompts, prompt_key
from trl_ext.data.layouts import Row
from trl_ext.data.problems import BadRows
from trl_ext.data.prompt_keys import joining_episode
from trl_ext.data.sources import Source
from trl_ext.errors import InputError, logger
from trl_ext.methods import METHODS
from trl_ext.rewards.texts import transcript
from trl_ext.runs import checkpoints
from trl_ext.runs.record import read_run
from trl_ext.runs.trained_rows import TrainedRows
from trl_ext.trainers.settings import trainer_class

Settings = dict[str, Any]

FEWEST_MEASURED = 6  # with fewer prompts, not even a gain on every one passes the sign-flip test
USUAL_SHARE, LARGEST_SHARE, FEW_HELD_OUT, MOST_HELD_OUT = 0.1, 0.2, 20, 256
ENOUGH_STEPS, MOST_EPOCHS, FEWEST_ROWS_PER_STEP, MOST_WARMUP = 30, 3, 4, 100
LONG_RUN, WIDE, NARROW = 1000, 4096, 512  # the methods' own rates are meant for long runs of wide models
RATE_TIMES_WIDTH, MOST_LORA_RATE = 0.1, 5e-4  # the limits of a raised rate
ROWS_READ = 50
GIVING_REWARDS = frozenset(("reward_funcs", "reward_model_name_or_path", "agent", "environment_factory"))
BATCH = "per_device_train_batch_size"
FITTED = ("eval_split", "do_eval", "assistant_only_loss", "num_train_epochs", "learning_rate", "warmup_steps")
# With any of these the user says what to evaluate on, or that there is to be nothing.
OF_HOLDING_OUT = frozenset(("eval_dataset_name", "eval_split", "do_eval"))


@dataclass(frozen=True)
class Data:
    source: Source
    read: ReadRows
    open_test_split: Callable[[], Source]  # raises `InputError` if there is none

    def rows(self) -> Iterator[Row]:
        """The good ones. The trainer reports the others."""
        return (row.values for row in self.read(self.source, BadRows()))

    def count(self) -> int:
        """In what a batch counts, which for a log is episodes."""
        return sum(1 if episode else sum(1 for _ in rows) for episode, rows in groupby(self.rows(), joining_episode))

    def test_prompts(self, skip_bad_rows: bool) -> set[int]:
        """Those that are not among the rows. There are none if the test split would stop a run."""
        with suppress(InputError):
            source, bad_rows = self.open_test_split(), BadRows(skip_bad_rows)
            keys = [prompt_key(row.values) for row in self.read(source, bad_rows)]
            bad_rows.stop_if_malformed(source.name)
            bad_rows.stop_if_too_many(source.name, len(keys) + bad_rows.count)
            seen = TrainedRows(self.rows())
            return {key for key in keys if not seen.count([key])}
        return set()


class Fit:
    """Chooses the settings that depend on the rows.

    Args:
        chosen: The settings so far.
        given: The user's, which win.
    """

    def __init__(self, method: str, data: Data, chosen: Settings, given: Settings) -> None:
        self._data, self._given, self._settings = data, given, chosen | given
        self._config_class = trainer_class(method).config_class
        self._is_online = METHODS[method].is_online
        self._is_supervised = METHODS[method].data == "sft" and not self._is_online
        self._is_dpo = method == "dpo"
        self._first = list(islice(data.rows(), ROWS_READ))

    def settings(self, tokenizer: Any, width: int) -> Settings:
        if (earlier := self._of_resumed_run()) is not None:
            return earlier
        fitted: Settings = {}
        if self._is_supervised and any("messages" in row for row in self._first):
            fitted["assistant_only_loss"] = True
        if self._is_dpo and not self._given.keys() & {"loss_type", "loss_weights"}:
            # At a raised rate, DPO alone overshoots and the answers ramble. A loss on the chosen ones holds it.
            fitted["loss_type"] = ["sigmoid", "sft"]
        steps = self._get("max_steps")
        if not self._data.source.is_stream:
            count = self._data.count()
            fitted |= self._hold_out(count)
            share = (fitted | self._given).get("eval_split") or 0
            batch, epochs, in_epochs = self._schedule(count * (1 - share) * self._size_of_a_row(tokenizer))
            fitted |= {BATCH: batch, "num_train_epochs": epochs}
            steps = steps if steps > 0 else in_epochs
            logger.info(f"The run will take about {steps:,} step{'s' * (steps > 1)}.")
        elif steps < 1:
            raise InputError("A stream has no length, so set `max_steps`.")
        if "learning_rate" not in self._given:
            fitted["learning_rate"] = rate(self._config_class.learning_rate, steps, width, self._get("use_peft"))
            if "lr_scheduler_type" not in self._given and steps >= 10:
                fitted["warmup_steps"] = min(steps // 10, MOST_WARMUP)
        return fitted

    def _hold_out(self, count: int) -> Settings:
        """Take the data's own test split if it can serve, or else a share of its `count` rows."""
        has_rewards = any(map(self._get, GIVING_REWARDS))
        if self._given.keys() & OF_HOLDING_OUT:
            return {}
        if "dataset_test_split" in self._given:
            return {"do_eval": True}
        if self._is_online and not has_rewards:
            return {}
        trained = TrainedRows.read(Path(self._get("model_name_or_path")).expanduser())

        def are_enough(prompts: set[int]) -> bool:
            return len(prompts) - trained.count(list(prompts)) >= FEWEST_MEASURED

        if are_enough(self._data.test_prompts(self._get("skip_bad_rows"))):
            logger.info("The data's test split is held out.")
            return {"do_eval": True}
        wanted = min(max(USUAL_SHARE * count, FEW_HELD_OUT), LARGEST_SHARE * count, MOST_HELD_OUT)
        share = float(f"{wanted / max(count, 1):.2g}")
        seed = self._get("seed") if self._get("data_seed") is None else self._get("data_seed")
        with suppress(InputError):  # too many rows have one prompt
            if are_enough(held_out_prompts(self._data.rows(), share, seed)):
                logger.info(f"About {wanted:,.0f} of the {count:,} rows are held out.")
                return {"eval_split": share}
        logger.info("No rows are held out, as too few of their prompts are distinct and new to the model.")
        return {}

    def _size_of_a_row(self, tokenizer: Any) -> float:
        """In what a batch counts: completions, blocks or rows."""
        if self._is_online:
            return self._get("num_generations") * self._get("num_iterations")
        if self._get("packing") and self._get("max_length") and self._first:
            return fmean(_tokens_in(row, tokenizer) for row in self._first) / self._get("max_length")
        return 1

    def _schedule(self, size: float) -> tuple[int, float, int]:
        """The batch size and the epochs that give an epoch of this `size` enough steps, and those steps."""

        def steps_per_epoch(batch: int) -> int:
            return max(1, ceil(size / max(1, batch * self._micro_batches)))

        batch, most_epochs = self._get(BATCH), self._given.get("num_train_epochs", MOST_EPOCHS)
        # Rewards are noisy, so an online method keeps its whole round.
        if not (self._is_online or self._given.keys() & {BATCH, "gradient_accumulation_steps"}):
            while (
                most_epochs * steps_per_epoch(batch) < ENOUGH_STEPS
                and batch // 2 * self._micro_batches >= FEWEST_ROWS_PER_STEP
            ):
                batch //= 2
        epochs = self._given.get("num_train_epochs", min(MOST_EPOCHS, ceil(ENOUGH_STEPS / steps_per_epoch(batch))))
        return batch, epochs, ceil(epochs * steps_per_epoch(batch))

    def _of_resumed_run(self) -> Settings | None:
        """The values of the run that is to be resumed, if one is. Its checkpoint would refuse any others."""
        resume = str(self._get("resume_from_checkpoint") or "false")
        if resume.lower() == "false":
            return None
        is_newest = resume.lower() in ("true", "auto")
        for checkpoint in checkpoints.in_order(Path(self._get("output_dir")))[::-1] if is_newest else [Path(resume)]:
            with suppress(InputError):  # resuming names what is damaged
                rows_per_step = checkpoints.read_state(checkpoint)["order"].get("rows_per_step")
                if config := read_run(checkpoint.parent).get("config"):
                    batch = max(1, rows_per_step // self._micro_batches) if rows_per_step else config[BATCH]
                    names = (*FITTED, "loss_type") if self._is_dpo else FITTED
                    return {BATCH: batch} | {name: config[name] for name in names if config.get(name)}
        return None

    @property
    def _micro_batches(self) -> int:
        """In one step, on all processes."""
        return max(1, self._get("gradient_accumulation_steps") * int(os.environ.get("WORLD_SIZE", 1)))

    def _get(self, name: str) -> Any:
        return self._settings.get(name, getattr(self._config_class, name, None))


def rate(usual: float, steps: int, width: int, has_adapter: bool) -> float:
    """Raise a method's `usual` rate for a short run and for a narrow model.

    Adam moves each weight by about the rate in a step, so few steps need a higher one. A layer's output sums as many
    of those moves as the model is wide, so a narrow model bears a higher one.
    """
    width = min(max(width, NARROW), WIDE)
    factor = sqrt(LONG_RUN / min(max(steps, ENOUGH_STEPS), LONG_RUN)) * sqrt(WIDE / width)
    usual, limit = (LORA_RATE_FACTOR * usual, MOST_LORA_RATE) if has_adapter else (usual, RATE_TIMES_WIDTH / width)
    return float(f"{max(usual, min(usual * factor, limit)):.2g}")


def _tokens_in(row: Row, tokenizer: Any) -> int:
    """Roughly, as no template is applied."""
    if "input_ids" in row:
        return len(row["input_ids"])
    texts = [transcript(row[name]) for name in ("text", "messages", "prompt", "completion") if row.get(name)]
    return len(tokenizer.encode(" ".join(texts), verbose=False))
