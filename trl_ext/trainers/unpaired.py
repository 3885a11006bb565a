"""Trainers on single answers that are labelled desirable or not."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor

from trl_ext import objectives
from trl_ext.data.convert import checked_rows
from trl_ext.data.examples import CheckedRow, Reader
from trl_ext.data.problems import BadRows
from trl_ext.data.sources import Source
from trl_ext.objectives import Answers
from trl_ext.objectives.unpaired import kl_estimate
from trl_ext.options import POSITIVE, one_of, option
from trl_ext.sequences import Example, TokenSequence
from trl_ext.step.batch import Batch, Step
from trl_ext.step.runner import Coupling
from trl_ext.trainers.objective import ObjectiveConfig, ObjectiveTrainer

__all__ = ["BCOConfig", "BCOTrainer", "KTOConfig", "KTOTrainer"]


class _LabelReader(Reader):
    """Takes pairs too, as two rows each."""

    def read(self, source: Source, bad_rows: BadRows) -> Iterator[CheckedRow]:
        for row in checked_rows(self.task, source, bad_rows):
            yield row._replace(values=row.values | {"numbers": (float(row.values["label"]),)})


class UnpairedTrainer(ObjectiveTrainer):
    task = "unpaired"

    def reader(self) -> Reader:
        return _LabelReader(self.task)

    def labelled(self, batch: Batch) -> tuple[Answers, Tensor]:
        return self.answers_of(batch), batch.numbers[0].bool()

    def batch_metrics(self, batch: Batch) -> dict[str, Tensor]:
        (answers, desirable), scores = self.labelled(batch), batch.scores
        rewards, metrics = self.args.beta * answers.log_ratio, {"entropy": scores.entropies}
        for side, rows in (("chosen", desirable), ("rejected", ~desirable)):
            metrics[f"rewards/{side}"], metrics[f"logps/{side}"] = rewards[rows], answers.logp[rows]
            metrics[f"logits/{side}"] = scores.mean_logits[batch.layout.repeat(rows)]
        if desirable.any() and not desirable.all():
            metrics["rewards/margins"] = rewards[desirable].mean() - rewards[~desirable].mean()
        return metrics


@dataclass
class BCOConfig(ObjectiveConfig):
    """The options of `BCOTrainer`."""

    reward_shift: bool = option(True, "Centre the rewards on their running mean.")


class BCOTrainer(UnpairedTrainer):
    """Trains the reward as a binary classifier of the label."""

    config_class = BCOConfig

    def loss_coupling(self) -> Coupling:
        return "step" if self.args.reward_shift else "example"

    def batch_loss(self, batch: Batch) -> Tensor:
        unshifted = {} if self.args.reward_shift else {"state": None}
        return self.call(objectives.bco, *self.labelled(batch), **unshifted).sum()


@dataclass
class KTOConfig(ObjectiveConfig):
    """The options of `KTOTrainer`, named as in TRL."""

    loss_type: str = option(
        "kto", "kto, or apo_zero_unpaired, which has no KL term.", one_of("kto", "apo_zero_unpaired")
    )
    desirable_weight: float = option(1.0, "The weight of desirable rows. Raise it if they are few.", POSITIVE)
    undesirable_weight: float = option(1.0, "The weight of undesirable rows. Raise it if they are few.", POSITIVE)
    train_sampling_strategy: str = option(
        "sequential", "sequential shuffles once, as in TRL. random does so each epoch."
    )

    def validate(self) -> None:
        super().validate()
        is_enough = self.rows_per_step > 1 or self.loss_type != "kto"
        self.require("per_device_train_batch_size", is_enough, "enough for two rows a step, to estimate the KL")


class KTOTrainer(UnpairedTrainer):
    """Raises desirable answers above, and lowers others below, an estimate of the KL from the reference."""

    config_class = KTOConfig

    def prepare_source(self, source: Source, is_training: bool) -> Any:
        data = super().prepare_source(source, is_training)
        if is_training and not source.is_stream:
            data.shuffle(self.args.seed_of_data)  # once, so that every epoch has the same mismatched rows to look up
        return data

    @property
    def reference_depends_on_step(self) -> bool:
        return self.args.loss_type == "kto"

    def reference_step(self, examples: list[Example]) -> Step:
        """Each row beside its mismatched twin, so that the reference computes their prompt once."""
        if self.args.loss_type != "kto":
            return Step(examples)
        twins = _mismatched([example.sequences[0] for example in examples], self.args.max_length)
        return Step(
            [
                replace(example, sequences=(*example.sequences, twin))
                for example, twin in zip(examples, twins, strict=True)
            ]
        )

    def make_step(self, examples: list[Example], batch_size: int) -> Step:
        both, self._kl_log_ratios = super().make_step(examples, batch_size), None
        if self.args.loss_type != "kto":
            return both
        twins = Step([replace(example, sequences=example.sequences[1:]) for example in both.examples])
        logps = self.runner.score(twins, batch_size).logps
        own, of_twins = (
            both.pick(both.per_token["reference"], list(range(side, len(both.sequences), 2))) for side in (0, 1)
        )
        self._kl_log_ratios = twins.layout(logps.device).rows(logps - of_twins).sum(1)
        return Step(examples, {"reference": own})

    def batch_loss(self, batch: Batch) -> Tensor:
        return self.call(objectives.kto, *self.labelled(batch), self._kl_log_ratios).sum()

    def batch_metrics(self, batch: Batch) -> dict[str, Tensor]:
        log_ratios = batch.scores.logps.new_zeros(1) if self._kl_log_ratios is None else self._kl_log_ratios
        return super().batch_metrics(batch) | {"kl": kl_estimate(log_ratios)}


def _mismatched(sequences: list[TokenSequence], max_length: int | None) -> list[TokenSequence]:
    """Each prompt with the answer of the nearest earlier row that has another prompt, going round the step."""
    starts = [sequence.scored_positions[0] for sequence in sequences]
    prompts = [sequence[:start] for sequence, start in zip(sequences, starts, strict=True)]
    identities, twins = [prompt.identities() for prompt in prompts], []
    for index, prompt in enumerate(prompts):
        earlier = range(index - 1, index - len(prompts), -1)
        other = next(
            (other for other in earlier if not np.array_equal(identities[other], identities[index])), index - 1
        )
        tokens, scored = sequences[other].tokens[starts[other] :], sequences[other].scored[starts[other] :]
        twin = TokenSequence.of(np.append(prompt.tokens, tokens), np.append(prompt.scored, scored), prompt.media)
        twins.append(twin[:max_length])
    return twins
