"""Trainers on chosen and rejected answers."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor
from transformers import TrainerCallback, TrainingArguments

from trl_ext.data.examples import Reader
from trl_ext.errors import InputError, did_you_mean
from trl_ext.objectives import Pairs
from trl_ext.step.batch import Batch
from trl_ext.trainers.base import BaseTrainer, choose_reference
from trl_ext.trainers.learner.needs import Needs
from trl_ext.trainers.learner.policy import Policy
from trl_ext.trainers.losses.objective import Objective, ObjectiveConfig, takes
from trl_ext.trainers.losses.pairs import PairLoss
from trl_ext.trainers.ranked import BEST_WORST, check_takes_lists, list_option

FLIPPED = "The share of preferences taken to be flipped."
NO_PAIR_LOSS = "`ranked_lists=plackett_luce` would replace this loss. Use it with plain DPO, or use `all_pairs`."


@dataclass
class PairedConfig(ObjectiveConfig):
    """The options that all preference methods share."""

    ranked_lists: str = list_option()


class PairedTrainer(BaseTrainer):
    """A preference method is a subclass that names its `config_class` and its `objective`.

    The objective takes `Pairs` and returns a loss for each. Its other parameters are filled from the config's fields
    of the same names, and a parameter `state` with running statistics that are kept in checkpoints.
    Set `needs_reference = False` if it has no use for one, and `coupling = "step"` if it compares pairs.
    The arguments are those of TRL's `DPOTrainer`.
    """

    config_class: ClassVar[type[PairedConfig]] = PairedConfig
    objective: ClassVar[Objective]
    loss_class: ClassVar[type[PairLoss]] = PairLoss
    task = "preference"
    collates = True
    needs_reference = True

    def __init__(
        self,
        model: Any,
        ref_model: Any = None,
        args: TrainingArguments | None = None,
        data_collator: Callable[..., Any] | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        compute_metrics: Callable[..., Any] | None = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        quantization_config: Any = None,
        peft_config: Any = None,
    ) -> None:
        self.ref_model = choose_reference(ref_model, args)
        super().__init__(
            model,
            args,
            train_dataset,
            eval_dataset,
            processing_class,
            callbacks,
            optimizers,
            quantization_config=quantization_config,
            peft_config=peft_config,
            data_collator=data_collator,
            compute_metrics=compute_metrics,
        )

    @classmethod
    def reader_for(cls, args: Any) -> Reader:
        return Reader(cls.task, keeps_lists=args.ranked_lists != BEST_WORST)

    def make_loss(self, policy: Policy) -> PairLoss:
        if self.args.ranked_lists == "plackett_luce":
            raise InputError(NO_PAIR_LOSS)
        objective = getattr(type(self), "objective", None)
        keeps_statistics = objective is not None and takes(objective, "state")  # which are those of whole steps
        needs = Needs("step" if keeps_statistics else "example", self.needs_reference)
        loss = self.loss_class(policy, needs, self.pair_loss)
        if objective and type(self).pair_loss is PairedTrainer.pair_loss:
            loss.check_parameters(objective, inputs=1)
            self._check_fields_are_read(objective)
        return loss

    def pair_loss(self, pairs: Pairs, batch: Batch) -> Tensor:
        """Override this to give the objective more than the config holds."""
        return self.loss.call(type(self).objective, pairs)

    def _check_hooks(self) -> None:
        check_takes_lists(self)
        super()._check_hooks()

    def _check_fields_are_read(self, objective: Objective) -> None:
        subclasses = [kind for kind in type(self).__mro__ if issubclass(kind, PairedTrainer)][:-1]
        members = [member for kind in subclasses for name, member in vars(kind).items() if name != "objective"]
        if any(inspect.isfunction(member) or isinstance(member, property | classmethod) for member in members):
            return  # any of them may read a field
        parameters = list(inspect.signature(objective).parameters)[1:]
        for name in self.args.users_fields():
            if name not in parameters:
                raise InputError(
                    f"{type(self.args).__name__} has the field `{name}`, which the objective does not take."
                    f"{did_you_mean(name, parameters)} Put a script's own options into another dataclass."
                )
