"""What holds for every pair loss."""

import inspect

import pytest
import torch

from trl_ext.objectives import Answers, Pairs, Running, orpo
from trl_ext.trainers.losses.dpo import LOSS_TYPES, TRL_NAMES

VARIANTS = [(name, {}) for name in LOSS_TYPES if name not in TRL_NAMES]
VARIANTS += [("f_dpo", {"divergence": name}) for name in ("forward_kl", "js", "alpha")] + [
    ("udpo", {"label_smoothing": 0.1})
]


def loss_and_gradient(name, options, logps, mask):
    """`logps` holds the policy's and the reference's values for the chosen side, and then the rejected."""
    logps = logps.clone().requires_grad_()
    pairs = Pairs(*(Answers(logps[side], mask, logps[side + 1], -torch.ones_like(logps[0])) for side in (0, 2)))
    extras = {
        "state": Running(),
        "chosen_keep": mask,
        "rejected_keep": mask,
        "generator": torch.Generator().manual_seed(0),
    }
    parameters = inspect.signature(LOSS_TYPES[name].function).parameters
    loss = (
        LOSS_TYPES[name]
        .function(pairs, **{key: value for key, value in extras.items() if key in parameters}, **options)
        .mean()
    )
    return loss, *torch.autograd.grad(loss, logps)


@pytest.mark.parametrize("filler", [-1e10, torch.nan])
@pytest.mark.parametrize(("name", "options"), VARIANTS)
def test_masked_positions_change_neither_loss_nor_gradient(name, options, filler):
    mask = torch.tensor([[1, 1, 0], [1, 0, 0]]).bool()
    logps = -torch.rand(4, 2, 3, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(
        *(loss_and_gradient(name, options, x, mask) for x in (logps, logps.masked_fill(~mask, filler)))
    )


@pytest.mark.parametrize(("name", "options"), VARIANTS)
def test_one_token_answers_at_margins_of_ten_thousand_stay_finite(name, options):
    logps = -1 - 10_000 * torch.eye(4)[..., None]
    assert all(value.isfinite().all() for value in loss_and_gradient(name, options, logps, torch.ones(4, 1).bool()))


def test_odds_stay_finite_for_a_certain_answer():
    logps = torch.tensor([[-1e-9], [0.0]], requires_grad=True)
    loss = orpo(Pairs(*(Answers(logps, torch.ones(2, 1)),) * 2)).mean()
    assert loss.isfinite() and torch.autograd.grad(loss, logps)[0].isfinite().all()
