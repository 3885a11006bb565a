import psutil
import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from tests.commands import fails, run
from tests.tiny import tiny_model
from trl_ext.automation import fake_step
from trl_ext.automation.fake_step import FakePass, PeakMemory, fake_peak, peak_of_a_pass, set_up
from trl_ext.engine import heap
from trl_ext.models.memory import Shape


def allocators_peak(profiler):
    """From the allocator's own events, which know nothing of `PeakMemory`."""
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    sizes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return torch.tensor(sizes).cumsum(0).max().item()


@pytest.mark.parametrize(("has_adapter", "checkpointing"), [(False, False), (True, True)])
def test_a_fake_pass_over_the_first_layers_holds_what_a_real_one_over_all_does(has_adapter, checkpointing):
    model = tiny_model(num_hidden_layers=2 * fake_step.LAYERS)
    fake = FakePass("cpu", has_adapter, False, False, checkpointing, tokens=600, max_length=200)
    expected = fake_peak(Shape.of_model(model), fake, False)
    model = set_up(model, fake, "all-linear")
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        peak_of_a_pass(model, fake)
    gradients = sum(weight.nbytes for weight in model.parameters() if weight.requires_grad)
    assert expected == pytest.approx(allocators_peak(profiler) - gradients, rel=0.05)


def test_views_count_once_and_freed_tensors_not_at_all():
    with PeakMemory() as memory:
        kept = torch.zeros(100)
        view = kept.view(10, 10).add_(1)
        for _ in range(3):
            torch.zeros(50)
    assert (memory.live, memory.peak) == (view.nbytes, view.nbytes + 200)


@pytest.mark.parametrize("name", ["mamba", "qwen3_moe"])
def test_a_plan_says_if_it_could_not_measure(name, tmp_path, capfd):
    tiny_model(name).config.save_pretrained(tmp_path)
    assert "rougher estimate" in run(capfd, "plan", tmp_path, "--precision", "float32")["summary"]


def test_a_policy_method_has_a_reference_only_with_a_kl(tiny, capsys):
    without, with_kl = (run(capsys, "plan", tiny, "--method", "grpo", *flags) for flags in ([], ["--beta", 0.1]))
    assert with_kl["memory"]["weights"] > without["memory"]["weights"] and with_kl["settings"]["beta"] == 0.1
    assert "only a policy method" in fails(capsys, "plan", tiny, "--beta", 0.1)


def test_the_heap_is_trimmed_only_when_the_process_outgrows_what_it_has_needed(monkeypatch):
    trims = []
    monkeypatch.setattr(heap, "_trim", trims.append)
    monkeypatch.setattr(heap, "_most_needed", psutil.Process().memory_info().rss - 2 * heap.SPARE_BYTES)
    for _ in range(3):
        heap.release_freed_memory()
    assert len(trims) == 1
