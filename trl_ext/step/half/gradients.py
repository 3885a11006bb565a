"""Sum the bf16 gradients of many packs."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from trl_ext.engine.sharding import is_shard
from trl_ext.step.half.choice import arithmetic_for
from trl_ext.step.half.rounding import key_from

# Until then, rounding to the nearest is the more exact. By 256 packs it would drop each further one whole.
PACKS_ROUNDED_PLAINLY = 16


@contextmanager
def added_without_bias(model: nn.Module, pack: int) -> Iterator[None]:
    """The context for the backward pass of the step's pack with this number. All processes enter it together."""
    with ExitStack() as stack:
        for number, weight in enumerate(model.parameters() if pack > PACKS_ROUNDED_PLAINLY else ()):
            if weight.requires_grad and weight.dtype == torch.bfloat16 and not is_shard(weight):
                add = partial(arithmetic_for(weight.device).add, key=key_from(pack, number))
                stack.enter_context(weight.register_hook(partial(_take_sum, weight, add)))
        yield


def _take_sum(weight: Tensor, add: partial[None], gradient: Tensor) -> Tensor:
    """Autograd then stores the sum as if it were the first gradient, and tells DDP as usual."""
    total = weight.grad
    if total is None or total.is_sparse or gradient.is_sparse or not total.is_contiguous():
        return gradient
    add(total, gradient.contiguous())
    weight.grad = None
    return total
