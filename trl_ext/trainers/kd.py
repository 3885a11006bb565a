"""Knowledge distillation."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor

from trl_ext import objectives
from trl_ext.engine import Divergence, Request, Teacher
from trl_ext.errors import InputError
from trl_ext.models import identity, tokenizing
from trl_ext.objectives.distillation import DIVERGENCES
from trl_ext.options import POSITIVE, SHARE, one_of, option
from trl_ext.step.batch import Batch
from trl_ext.trainers.config import BaseConfig, given_once
from trl_ext.trainers.sft import SFTConfig, SFTTrainer, TokenTrainer

__all__ = ["KDConfig", "KDTrainer"]

TEACHER_WEIGHTS = "teacher's weights"


@dataclass
class TeacherConfig(BaseConfig):
    teacher_model_name_or_path: str | None = option(None, "The teacher. It must have the model's vocabulary.")
    teacher_model_init_kwargs: dict[str, Any] | str | None = option(None, "Passed to its `from_pretrained`.")
    divergence: str = option("forward_kl", f"One of {', '.join(DIVERGENCES)}.", one_of(*DIVERGENCES))
    js_weight: float = option(0.5, "The teacher's share of js's mixture.", (lambda w: 0 < w < 1, "between 0 and 1"))
    temperature: float = option(2.0, "Both models' logits are divided by this in the divergence.", POSITIVE)
    alpha: float = option(0.5, "The weight of the data's own tokens. The teacher has the rest.", SHARE)

    def validate(self) -> None:
        super().validate()
        self.require("js_weight", self.divergence == "js" or self.js_weight == 0.5, "left out unless it is for js")
        self.require("teacher_model_init_kwargs", not isinstance(self.teacher_model_init_kwargs, str), "a JSON object")


class TeacherTrainer(TokenTrainer):
    def __init__(
        self, model: Any, args: Any = None, *arguments: Any, teacher_model: Any = None, **options: Any
    ) -> None:
        self.teacher_model = given_once("teacher_model", teacher_model, args, "teacher_model_name_or_path")
        if self.teacher_model is None or (self.teacher_model is model and not isinstance(model, str | Path)):
            raise InputError("Distillation needs a second model. Give `teacher_model_name_or_path`.")
        super().__init__(model, args, *arguments, **options)

    def setup(self) -> None:
        super().setup()
        options = {"trust_remote_code": self.args.trust_remote_code, **(self.args.teacher_model_init_kwargs or {})}
        if isinstance(name := self.teacher_model, str | Path):
            self.teacher_model = self.model_loader.load_frozen(str(name), options, self.accelerator, trained=True)
        elif self.args.teacher_model_init_kwargs:
            raise InputError("`teacher_model_init_kwargs` cannot apply to a model that is loaded. Pass its name.")
        self.teacher_model.eval()
        kinds = {model.config.is_encoder_decoder for model in (self.model, self.teacher_model)}
        if len(kinds) > 1 or not tokenizing.shares_vocabulary(
            self.teacher_model, self.model, self.encoder.tokenizer, options
        ):
            raise InputError(
                "The teacher has another vocabulary than the model, so their logits cannot be compared. "
                "Take a teacher of the same family, or have it write data for `trl-ext sft`."
            )
        self._teacher: Teacher | None = None

    def describe_objective(self) -> dict[str, Any]:
        return super().describe_objective() | {TEACHER_WEIGHTS: identity.of_model(self.teacher_model)}

    def _check_objective(self, checkpoint: Path, then: dict[str, Any]) -> None:
        if TEACHER_WEIGHTS in then:  # so it may move. Format 1 knows it by name alone.
            then = {name: value for name, value in then.items() if name != "teacher_model_name_or_path"}
        super()._check_objective(checkpoint, then)

    def request(self) -> Request:
        divergence = Divergence(self.args.divergence, self.args.temperature, self.args.js_weight)
        self._teacher = self._teacher or Teacher(self.frozen_engine(self.teacher_model), divergence)
        return Request(teacher=self._teacher)

    def batch_loss(self, batch: Batch) -> Tensor:
        args, scores = self.args, batch.scores
        return objectives.kd(-self.token_loss(scores.logps), scores.divergences, args.alpha, args.temperature).sum()

    def batch_metrics(self, batch: Batch) -> dict[str, Tensor]:
        return super().batch_metrics(batch) | {"divergence": batch.scores.divergences, "nll": -batch.scores.logps}


@dataclass
class KDConfig(SFTConfig, TeacherConfig):
    """The options of `KDTrainer`."""

    _VALID_DICT_FIELDS: ClassVar = [*SFTConfig._VALID_DICT_FIELDS, "teacher_model_init_kwargs"]


class KDTrainer(TeacherTrainer, SFTTrainer):
    """Trains toward a teacher's distribution at each token that `SFTTrainer` would train on. It takes its arguments.

    Args:
        teacher_model: A model, or the name of one.
    """

    config_class = KDConfig
