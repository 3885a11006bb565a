"""The loss of a reward model."""

from torch import Tensor

from trl_ext.objectives.primitives import logistic


def rm(
    chosen_score: Tensor, rejected_score: Tensor, margin: Tensor | float = 0.0, center_weight: float = 0.0
) -> Tensor:
    """`-log sigmoid(chosen - rejected - margin) + center_weight (chosen + rejected)^2`.

    Ouyang 2022, arXiv 2203.02155. The centring term is from Eisenstein 2023, arXiv 2312.09244.
    """
    return logistic(chosen_score - rejected_score - margin) + center_weight * (chosen_score + rejected_score) ** 2
