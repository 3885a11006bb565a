"""Weights that stay in bf16, against float32 ones under torch's own optimisers."""

import copy
from functools import partial

import pytest
import torch
from transformers.optimization import Adafactor

from tests.tiny import relative_error
from trl_ext.step.half import rounding
from trl_ext.step.half.choice import arithmetic_for
from trl_ext.step.half.gradients import added_without_bias
from trl_ext.step.half.updates import REMAINDER, keep_small_updates

OPTIMISERS = {
    "adamw": partial(torch.optim.AdamW, lr=2e-5, weight_decay=0.5),
    "amsgrad": partial(torch.optim.AdamW, lr=2e-5, amsgrad=True),
    "fused adamw": partial(torch.optim.AdamW, lr=2e-5, fused=True),
    "sgd": partial(torch.optim.SGD, lr=2e-6, momentum=0.9),
    "adafactor": partial(Adafactor, lr=2e-5, relative_step=False, scale_parameter=False),
}


@pytest.fixture(autouse=True)
def fresh_choice():
    arithmetic_for.cache_clear()
    yield
    arithmetic_for.cache_clear()


def noise(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).bfloat16()


def first_weights():
    """From 1/16 to 1/8, where bf16 moves in steps of 0.0005."""
    return (1 + noise(0, 16, 64).abs() % 1) / 16


def take_steps(optimiser, steps):
    for step in steps:
        for weight in optimiser.param_groups[0]["params"]:
            weight.grad = (noise(1, *weight.shape) + noise(2 + step, *weight.shape)).to(weight)
        optimiser.step()


def start(name, dtype=torch.bfloat16, device="cpu", keeps=True):
    """A matrix in `dtype`, beside a vector that is always in float32."""
    matrix, vector = torch.nn.Parameter(first_weights().to(device, dtype)), torch.nn.Parameter(torch.ones(8).to(device))
    optimiser = OPTIMISERS[name]([matrix, vector])
    if keeps:
        keep_small_updates(optimiser)
    return matrix, vector, optimiser


def assert_follows_float32(name, device, steps):
    runs = start(name, device=device), start(name, torch.float32, device), start(name, device=device, keeps=False)
    for *_, optimiser in runs:
        take_steps(optimiser, range(steps))
    (kept, vector, optimiser), (wanted, wanted_vector, _), (plain, *_) = runs
    first, exact = first_weights().to(device), rounding.widen(kept.data, optimiser.state[kept][REMAINDER])
    assert relative_error(exact - first, wanted - first) < 0.03
    assert relative_error(plain.float() - first, wanted - first) > 0.9
    assert kept.dtype == torch.bfloat16 and (kept - exact).abs().max() <= 2**-11
    assert torch.equal(vector, wanted_vector)


@pytest.mark.parametrize("name", OPTIMISERS)
def test_updates_far_below_the_last_digit_add_up(name):
    assert_follows_float32(name, "cpu", 40)


def test_the_kernel_keeps_them_too(device):
    assert arithmetic_for(torch.empty(0, device=device).device) is not rounding
    assert_follows_float32("adamw", device, 40)


def test_updates_below_the_remainder_are_right_on_average():
    weight, remainder = torch.ones(50_000).bfloat16(), torch.zeros(50_000, dtype=torch.uint8)
    for key in range(10):
        rounding.narrow(rounding.widen(weight, remainder) + 2**-20, weight, remainder, rounding.key_from(key))
    assert (rounding.widen(weight, remainder) - 1).mean() == pytest.approx(10 * 2**-20, rel=0.03)


def test_the_second_moment_decays_by_less_than_its_last_digit():
    weight, zeros, square = torch.ones(2000).bfloat16(), torch.zeros(2000).bfloat16(), torch.ones(2000).bfloat16()
    step = rounding.AdamStep(kept=1.0, rate=0.0, beta1=0.9, beta2=0.999, correction=1.0, eps=1e-8)
    for number in range(100):
        rounding.adamw(weight, zeros.to(torch.uint8), zeros, zeros, square, step, rounding.key_from(number))
    assert square.float().mean() == pytest.approx(0.999**100, abs=2e-3)


def assert_edge_values_survive(device):
    arithmetic, nan = arithmetic_for(torch.empty(0, device=device).device), torch.nan
    weight, gradient = torch.tensor([[0, -0.0, -1, 1], [0, 0, 0, nan]], device=device).bfloat16()
    remainder, (mean, square) = torch.tensor([200, 200, 0, 0], device=device).byte(), weight.new_zeros(2, 4)
    step = rounding.AdamStep(kept=1.0, rate=0.1, beta1=0.9, beta2=0.999, correction=1.0, eps=1e-8)
    arithmetic.adamw(weight, remainder, gradient, mean, square, step, key=3)
    torch.testing.assert_close(weight.float().cpu(), torch.tensor([0, 0, -1, nan]), equal_nan=True)
    arithmetic.add(weight, weight.new_tensor([torch.inf, -torch.inf, 0, 1]), key=3)
    torch.testing.assert_close(weight.float().cpu(), torch.tensor([torch.inf, -torch.inf, -1, nan]), equal_nan=True)


def test_zero_stays_zero_and_nan_stays_nan():
    assert_edge_values_survive("cpu")


def test_they_do_in_the_kernel_too(device):
    assert_edge_values_survive(device)


def test_a_kernel_that_is_wrong_is_not_used(device, fresh_trials, monkeypatch, caplog):
    monkeypatch.setattr("trl_ext.step.half.fused.add", lambda total, addend, key: total.add_(addend))
    assert arithmetic_for(device) is rounding
    assert "Not using the fused update of bf16 weights" in caplog.text


@pytest.mark.parametrize("name", OPTIMISERS)
def test_a_saved_optimiser_goes_on_bit_for_bit(name):
    unbroken, _, optimiser = start(name)
    take_steps(optimiser, range(3))
    resumed, _, second = start(name)
    resumed.data.copy_(unbroken)
    second.load_state_dict(copy.deepcopy(optimiser.state_dict()))
    for one in (optimiser, second):
        take_steps(one, range(3, 6))
    assert torch.equal(resumed, unbroken)
    torch.testing.assert_close(second.state[resumed], optimiser.state[unbroken], rtol=0, atol=0)


def test_adamw_holds_five_bytes_for_each_weight():
    weight, _, optimiser = start("adamw")
    take_steps(optimiser, range(1))
    assert sum(value.nbytes for value in optimiser.state[weight].values() if value.ndim) == 5 * weight.numel()


def test_an_optimiser_that_cannot_keep_them_says_so(caplog):
    keep_small_updates(torch.optim.LBFGS([torch.nn.Parameter(first_weights())]))
    assert "Small updates will be lost" in caplog.text


def test_the_gradients_of_many_packs_add_up():
    """Rounded to the nearest, a sum of ones in bf16 would stop at 256."""
    layer = torch.nn.Linear(500, 1, bias=False, dtype=torch.bfloat16)
    for pack in range(1, 401):
        with added_without_bias(layer, pack):
            layer.weight.sum().backward()
    assert layer.weight.grad.float().mean() == pytest.approx(400, abs=2)
