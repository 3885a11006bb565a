"""Checks on a loss function of the user's."""

from dataclasses import replace

import torch
from torch import Tensor

from trl_ext.engine import Scores
from trl_ext.errors import InputError
from trl_ext.step.batch import Batch
from trl_ext.step.runner import Coupling, LossShare

TOLERANCE = 1e-3  # far above rounding, and far below what a wrong normaliser does


def checked(loss: LossShare) -> LossShare:
    def call(batch: Batch) -> Tensor:
        value = loss(batch)
        if not (isinstance(value, Tensor) and value.ndim == 0):
            raise InputError("The loss must return a tensor with one number, such as a sum or a mean.")
        if batch.scores.table.requires_grad and not value.requires_grad:
            raise InputError("The loss has no gradient. Of `batch.scores`, only `logps` and `entropies` have one.")
        return value

    return call


def check_reads_scores_alone(loss: LossShare, whole: Batch) -> None:
    """A term that goes around the scores would get no gradient, or one for each pack. `whole` has no gradient."""
    if loss(whole).requires_grad:
        raise InputError(
            "The loss uses a weight or another tensor with a gradient, and only `batch.scores` can pass one on. "
            "Detach it. For a penalty on the weights' size, set `weight_decay`."
        )


def check_adds_up(loss: LossShare, whole: Batch, coupling: Coupling) -> None:
    """A loss that is given a step in parts must have the same gradient however the step is cut."""
    step = whole.step
    units = step.groups if coupling == "example" else [[index] for index in range(len(step.sequences))]
    if coupling == "step" or len(units) < 2:
        return
    table = whole.scores.table.clone().requires_grad_()
    (together,) = torch.autograd.grad(loss(replace(whole, scores=Scores(table, step.lengths))), table)
    total = table.new_zeros(())
    for half in (units[::2], units[1::2]):
        indices = [index for unit in half for index in unit]
        scores = Scores(step.pick(table, indices), [step.lengths[index] for index in indices])
        total = total + loss(step.batch(scores, indices))
    (apart,) = torch.autograd.grad(total, table)
    if (together - apart).norm() > TOLERANCE * together.norm():
        raise InputError(
            f'With `coupling="{coupling}"` the loss is given parts of the examples, and its values must add up. '
            "Sum over the batch and divide by a constant, such as `batch.step.num_scored`, or leave `coupling` out."
        )
