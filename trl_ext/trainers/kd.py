"""Knowledge distillation."""

from dataclasses import dataclass
from typing import Any, ClassVar

from trl_ext.trainers.learner.policy import Policy
from trl_ext.trainers.losses.tokens import DistillLoss, TeacherConfig, choose_teacher
from trl_ext.trainers.sft import LOSSES, SFTConfig, SFTTrainer

__all__ = ["KDConfig", "KDTrainer"]


@dataclass
class KDConfig(SFTConfig, TeacherConfig):
    """The options of `KDTrainer`."""

    _VALID_DICT_FIELDS: ClassVar = [*SFTConfig._VALID_DICT_FIELDS, "teacher_model_init_kwargs"]


class KDTrainer(SFTTrainer):
    """Trains toward a teacher's distribution at each token that `SFTTrainer` would train on. It takes its arguments.

    Args:
        teacher_model: A model, or the name of one.
    """

    config_class = KDConfig

    def __init__(
        self, model: Any, args: Any = None, *arguments: Any, teacher_model: Any = None, **options: Any
    ) -> None:
        self.teacher_model = choose_teacher(teacher_model, model, args)
        super().__init__(model, args, *arguments, **options)

    def make_loss(self, policy: Policy) -> DistillLoss:
        loss = DistillLoss(policy, self.teacher_model, LOSSES[self.args.loss_type])
        self.teacher_model = loss.teacher
        return loss
