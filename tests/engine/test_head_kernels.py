"""The head's two kinds of arithmetic against whole logits, and what the fused one costs."""

import pytest
import torch
from torch._subclasses import FakeTensorMode

from tests.devices import Traffic, count_kernels
from tests.tiny import relative_error
from trl_ext.engine import Divergence, kernels, logprobs, precision
from trl_ext.engine.logprobs import Logits
from trl_ext.engine.tiles import Formula, LogitTransform
from trl_ext.objectives import teacher_divergence

CAPPED = LogitTransform(0.7, 4.0)
# Each with the teacher's vocabulary, where the student's is 300: shorter by more than a tile, longer, or the same.
CASES = pytest.mark.parametrize(
    ("formula", "vocabulary"),
    [
        (Formula(LogitTransform()), 300),
        (Formula(CAPPED, stats=True, entropy_gradient=True), 300),
        (Formula(LogitTransform(0.5), True, divergence=Divergence("forward_kl", 2.0), teacher_transform=CAPPED), 200),
        (Formula(CAPPED, divergence=Divergence("reverse_kl", 1.5)), 330),
        (Formula(LogitTransform(), divergence=Divergence("js", 0.8, 0.3)), 200),
    ],
)


def assert_equals_whole_logits(formula, vocabulary, device, monkeypatch):
    monkeypatch.setattr(logprobs, "_tile_width", lambda targets: 128)
    monkeypatch.setattr(logprobs, "KEPT_LOGITS", 700)
    torch.manual_seed(0)
    inputs = [torch.randn(shape, device=device, requires_grad=True) for shape in ((5, 8), (300, 8), (300,))]
    teacher = Logits(torch.randn(5, 6, device=device), torch.randn(vocabulary, 6, device=device))
    targets = torch.tensor([0, 127, 128, 250, 299], device=device)
    table = logprobs.score(Logits(*inputs), (lambda: teacher) if formula.divergence else None, targets, formula)

    logits = formula.transform(torch.nn.functional.linear(*inputs).double())
    logps, wanted = logits.log_softmax(1), torch.zeros_like(table, dtype=torch.float64)
    wanted[:, 0] = logps.gather(1, targets[:, None])[:, 0]
    if formula.stats:
        entropies = -(logps.exp() * logps).sum(1)
        wanted[:, 1] = entropies if formula.entropy_gradient else entropies.detach()
        others = logits.argmax(1) == targets, logits.mean(1), (2 * logps).logsumexp(1)
        wanted[:, 2:5] = torch.stack(others, 1).detach()
    if divergence := formula.divergence:
        taught, shared = formula.teacher_transform((teacher.values @ teacher.weight.T).double()), min(300, vocabulary)
        wanted[:, 5] = teacher_divergence(logits[:, :shared], taught[:, :shared], *vars(divergence).values())
    torch.testing.assert_close(table, wanted.float(), atol=2e-5, rtol=1e-5)
    weights = torch.randn_like(table)
    gradients = [torch.autograd.grad((values * weights).sum(), inputs) for values in (table, wanted)]
    assert max(map(relative_error, *gradients)) < 2e-5


@CASES
def test_plain_tiles_equal_whole_logits(formula, vocabulary, monkeypatch):
    assert_equals_whole_logits(formula, vocabulary, "cpu", monkeypatch)


@CASES
def test_the_kernel_equals_whole_logits_in_one_pass_each_way(formula, vocabulary, device, monkeypatch):
    monkeypatch.setattr("trl_ext.engine.kernels.head.BLOCK", 64)
    monkeypatch.setattr(logprobs, "TRIAL_SHAPE", (3, 150))
    assert_equals_whole_logits(formula, vocabulary, device, monkeypatch)
    launches = count_kernels(monkeypatch)
    assert_equals_whole_logits(formula, vocabulary, device, monkeypatch)
    is_js = formula.divergence and formula.divergence.kind == "js"  # it needs both normalisers first
    assert launches["head"] == 3 * (3 if is_js else 2)


@pytest.mark.parametrize(
    ("formula", "most_gigabytes"),
    [
        (Formula(LogitTransform(), stats=True), 4),
        (Formula(CAPPED, stats=True, entropy_gradient=True), 4),
        (Formula(LogitTransform(), stats=True, divergence=Divergence()), 6),
    ],
)
def test_the_bytes_that_a_large_head_moves_beside_its_products(formula, most_gigabytes, fused, monkeypatch):
    monkeypatch.setattr(kernels, "passes", lambda *_: True)
    monkeypatch.setattr(precision, "_has_mixed_product", lambda total: total.dtype == torch.float32)
    monkeypatch.setattr(torch, "addmm", lambda *_, **__: None)  # older fake tensors do not know its `out_dtype`
    monkeypatch.setattr(logprobs, "CPU_TILE", logprobs.DEVICE_TILE)
    with FakeTensorMode():
        states, weight = (torch.empty(rows, 2048, dtype=torch.bfloat16, requires_grad=True) for rows in (4096, 128256))
        teacher, targets = Logits(states.detach(), weight.detach()), torch.empty(4096, dtype=torch.long)
    with states.fake_mode, Traffic(monkeypatch) as traffic:
        table = logprobs.score(
            Logits(states, weight), (lambda: teacher) if formula.divergence else None, targets, formula
        )
        torch.autograd.grad(table.sum(), [states, weight])
    assert 3e9 < traffic.bytes - traffic.product_bytes < most_gigabytes * 1e9
    assert traffic.launches < 140


@pytest.mark.gpu
def test_products_are_summed_without_rounding_each():
    first, second = (torch.randn(64, 64, device="cuda", dtype=torch.bfloat16) for _ in range(2))
    total = torch.full((64, 64), torch.nan, device="cuda")
    precision.add_product(total, first, second, overwrite=True)
    precision.add_product(total, first, second)
    assert relative_error(total, 2 * first.double() @ second.double()) < 1e-5
