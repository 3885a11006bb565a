import pytest
import torch

from trl_ext.objectives import Answers, Pairs, dpo


@pytest.mark.parametrize("filler", [-1e10, torch.nan])
def test_masked_positions_change_neither_loss_nor_gradient(filler):
    mask = torch.tensor([[1, 1, 0], [1, 0, 0]]).bool()
    values, results = -torch.rand(4, 2, 3, generator=torch.Generator().manual_seed(0)), []
    for logps in (values.clone(), values.masked_fill(~mask, filler)):
        logps.requires_grad_()
        loss = dpo(Pairs(Answers(logps[0], mask, logps[1]), Answers(logps[2], mask, logps[3]))).mean()
        results.append((loss, *torch.autograd.grad(loss, logps)))
    torch.testing.assert_close(*results)
