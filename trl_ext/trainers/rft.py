"""Rejection-sampling fine-tuning."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from trl_ext.data.candidates import CandidateReader
from trl_ext.data.examples import Reader
from trl_ext.data.held import HeldData
from trl_ext.data.sources import Source, as_source
from trl_ext.errors import InputError, logger
from trl_ext.options import POSITIVE, option, refused
from trl_ext.step.batch import Step
from trl_ext.trainers.config import BaseConfig
from trl_ext.trainers.run import held_out
from trl_ext.trainers.run.data import TrainingData
from trl_ext.trainers.sft import SFTConfig, SFTTrainer

__all__ = ["RFTConfig", "RFTTrainer"]


@dataclass
class SelectionConfig(BaseConfig):
    reward_threshold: float | None = option(0.5, "Keep answers with at least this reward. None keeps any.")
    keep_best: int | None = option(None, "Of those, keep at most this many for each prompt, best first.", POSITIVE)


@dataclass
class RFTConfig(SFTConfig, SelectionConfig):
    """The options of `RFTTrainer`."""

    dataset_text_field: str = refused("text", "Rows need a prompt and an answer.")


class RFTTrainer(SFTTrainer):
    """Supervised fine-tuning on the answers whose reward is high enough. It takes the arguments of `SFTTrainer`."""

    config_class = RFTConfig
    task = "scored"
    needs_train_dataset = False

    def step(self, rows: Sequence[dict[str, Any]], rewards: Sequence[float] | None = None) -> dict[str, float]:
        """Take one optimiser step on rows in any layout that `SFTTrainer` reads. Give all processes the same ones.

        With `rewards`, it is on the rows that the config keeps, and is not taken if there are none.
        Returns the step's metrics, with the number of rows `kept`.
        """
        reader = Reader("sft")
        if rewards is not None:
            if len(rewards) != len(rows):
                raise InputError(f"There are {len(rows)} rows and {len(rewards)} rewards. Give one for each.")
            rows = [{**row, "score": reward} for row, reward in zip(rows, rewards, strict=True)]
            reader = replace(self._candidates, may_keep_none=True)
        data = self.training_data
        source = held_out.recording(as_source(rows, "rows"), reader, data.trained_rows)
        examples = HeldData(source, reader, self.encoder, self.args.skip_bad_rows, may_be_empty=True)
        if examples.conversational:
            data.stop_at_end_of_turn()
        data.check_same_rows(examples)
        self.learner.loop.begin()
        step = Step(examples)
        self.lifecycle.count_tokens(step.sequences, sources=())
        return (self.take_step(step) if examples else {}) | {"kept": len(examples)}

    @classmethod
    def reader_for(cls, args: Any) -> CandidateReader:
        return CandidateReader(cls.task, threshold=args.reward_threshold, best=args.keep_best)

    def reader(self) -> Reader:
        if self._formatting_func:
            raise InputError("`formatting_func` would join prompt and answer, which must stay apart here.")
        return self._candidates

    def prepare_source(self, data: TrainingData, source: Source, is_training: bool) -> Any:
        examples, counts = super().prepare_source(data, source, is_training), self._candidates.counts
        if not source.is_stream and counts["seen"]:
            logger.info(f"Keeping {counts['kept']:,} of the {counts['seen']:,} answers in {source.name}.")
        return examples

    @cached_property
    def _candidates(self) -> CandidateReader:
        return self.reader_for(self.args)
