import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from trl_ext.step.ragged import Ragged


@pytest.mark.parametrize("seed", range(5))
def test_it_equals_a_loop_over_the_sequences(seed):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(0, 6, 9).tolist()
    values = torch.tensor(rng.normal(size=(sum(lengths), 2)), requires_grad=True)
    layout, parts, chosen = Ragged(lengths, values.device), values.split(lengths), rng.integers(0, 9, 5)
    rows, wanted = layout.rows(values), pad_sequence(list(parts), batch_first=True)
    assert torch.equal(rows, wanted) and torch.equal(layout.flat(rows), values)
    assert torch.equal(*(torch.autograd.grad(side.square().sum(), values)[0] for side in (rows, wanted)))
    assert torch.equal(values[layout.places(chosen)], torch.cat([parts[number] for number in chosen]))
    assert layout.repeat(torch.arange(9)).tolist() == [number for number, part in enumerate(parts) for _ in part]
    assert not len(layout.places([]))
