"""Fused norms, rotary embeddings and gates: against the model's own layers, and when they must not be used."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack

import pytest
import torch
from torch._subclasses import FakeTensorMode
from transformers import LlamaConfig
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama import modeling_llama

from tests.devices import KERNEL_MODULES, Traffic, count_kernels
from tests.tiny import (
    assert_matches_plain,
    random_tree,
    relative_error,
    through_engine,
    through_plain_model,
    tiny_model,
)
from trl_ext.engine import Engine, kernels
from trl_ext.engine.fusions import find_fusions, norms, rotary

pytestmark = pytest.mark.usefixtures("fused")


def small_tree():
    return random_tree(0, count=3, longest_branch=12)


def with_random_norms(name, **overrides):
    model = tiny_model(name, num_hidden_layers=1, **overrides)
    for weight in model.parameters():
        if weight.ndim == 1:
            torch.nn.init.normal_(weight, 0.5, 0.3)
    return model


ONE_LAYER = {"layer_types": ["sliding_attention"]}


@pytest.mark.parametrize(
    ("name", "overrides", "in_norms", "in_rotary", "in_gates"),
    [
        ("llama", {}, 3, 2, 1),
        ("qwen3_moe", {}, 5, 2, 1),  # norms of heads, and experts
        ("gemma3_text", ONE_LAYER, 7, 2, 1),  # weights that count from 1, and GELU
        ("phi3", {"partial_rotary_factor": 0.5}, 3, 2, 1),  # gates that are halves of one tensor
        ("gpt_oss", ONE_LAYER, 3, 2, 0),  # angles of half the width
        ("cohere", {}, 0, 0, 1),  # its norm takes off the mean, and its rotation pairs neighbours
        ("lfm2", {"layer_types": ["full_attention"]}, 5, 2, 0),
    ],
)
def test_each_is_one_launch_each_way_with_the_plain_result(
    name, overrides, in_norms, in_rotary, in_gates, device, monkeypatch
):
    engine = Engine(with_random_norms(name, **overrides).to(device))
    launches = count_kernels(monkeypatch)
    assert_matches_plain(engine, small_tree(), budget=1000)
    assert (launches["norm"], launches["rotary"], launches["gate"]) == (2 * in_norms, 2 * in_rotary, 2 * in_gates)


def test_half_precision_under_checkpointing_is_as_close_to_float32_as_the_plain_model(device):
    # The interpreter truncates to bf16, where a GPU rounds.
    half = torch.bfloat16 if device.type == "cuda" else torch.float16
    model, tree = with_random_norms("qwen3").to(device).train(), small_tree()
    model.activation_checkpointing_enable()
    exact = through_plain_model(model, tree)
    with torch.autocast(device.type, half, cache_enabled=False):
        plain = through_plain_model(model, tree)
    engine = Engine(model, autocast=half)
    assert len(engine.path.fusions) == 3
    for got, rival, want in zip(through_engine(engine, tree), plain, exact, strict=True):
        assert relative_error(got, want) < 1.5 * relative_error(rival, want)


def test_a_norm_that_differs_only_on_large_values_is_left_alone(device, monkeypatch):
    own = modeling_llama.LlamaRMSNorm.forward
    monkeypatch.setattr(modeling_llama.LlamaRMSNorm, "forward", lambda self, x: own(self, x.clamp(-1e4, 1e4)))
    launches = count_kernels(monkeypatch)
    Engine(with_random_norms("llama").to(device), trains=False)
    assert launches["gate"] and not launches["norm"]


def test_an_activation_that_is_not_multiplied_at_once_costs_that_fusion_alone(device, monkeypatch, caplog):
    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x)).clamp(max=1e4) * self.up_proj(x))

    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", forward)
    engine = Engine(with_random_norms("llama").to(device), trains=False)
    assert [fusion.name for fusion in engine.path.fusions] == ["fused norms", "fused rotary embeddings"]
    assert caplog.text.count("Running without fused gated activations") == 1


@pytest.mark.parametrize("fault", ["gradient", "error"])
@pytest.mark.usefixtures("fresh_trials")
def test_a_kernel_that_fails_its_trial_is_named_and_not_used(fault, device, monkeypatch, caplog):
    from trl_ext.engine.kernels import gate

    def broken(gate_values, up, is_gelu):
        if fault == "error":
            raise RuntimeError("no such instruction")
        return torch.nn.functional.silu(gate_values) * up.detach() + 0 * up

    monkeypatch.setattr(gate, "gated", broken)
    assert_matches_plain(Engine(with_random_norms("llama").to(device)), small_tree())
    assert caplog.text.count("Not using the fused gated activation") == 1


def test_the_model_and_its_family_are_left_as_they_were(device):
    model, rotate = with_random_norms("llama").to(device), modeling_llama.apply_rotary_pos_emb
    attributes = [set(vars(module)) for module in model.modules()]
    state = torch.get_rng_state()
    with Engine(model).active():
        assert modeling_llama.apply_rotary_pos_emb is not rotate
    assert modeling_llama.apply_rotary_pos_emb is rotate and torch.equal(torch.get_rng_state(), state)
    assert [set(vars(module)) for module in model.modules()] == attributes
    assert all(weight.grad is None for weight in model.parameters())


def test_the_kernels_can_be_switched_off(monkeypatch):
    assert kernels.are_wanted(torch.device("cuda"))
    monkeypatch.setenv("TRL_EXT_KERNELS", "0")
    assert not kernels.are_wanted(torch.device("cuda"))


@pytest.mark.jobs
@pytest.mark.parametrize("card", [80, 90])
def test_every_kernel_compiles_for_real_cards_within_their_registers_and_shared_memory(card):
    command = [sys.executable, "-m", "tests.engine.compile_kernels", str(card)]
    output = subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"}, text=True)
    compiled = [json.loads(line) for line in output.splitlines()]
    assert {kernel["kernel"].partition(".")[0] for kernel in compiled} == set(KERNEL_MODULES)
    assert all(kernel["shared"] <= 99 * 1024 and not kernel["spilled"] for kernel in compiled)  # an L4's limit
    assert {kernel["kernel"] for kernel in compiled if kernel["uses_tensor_cores"]} == {"decode._attend_to_a_split"}


@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16])
def test_the_bytes_that_a_layer_of_a_1b_model_moves_beside_its_products(weights, monkeypatch):
    monkeypatch.setattr(kernels, "passes", lambda *_: True)
    monkeypatch.setattr(norms, "_measure", lambda module, width: (1e-5, 0.0))
    monkeypatch.setattr(rotary, "_measure", lambda function, call: 32)
    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS, "free", lambda module, q, k, v, *_, **__: (Free.apply(q, k, v), None))
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8}
    with FakeTensorMode():
        layer = modeling_llama.LlamaDecoderLayer(LlamaConfig(**sizes, attn_implementation="free"), 0)
        for module in layer.modules():
            if hasattr(module, "weight"):
                module.weight = torch.nn.Parameter(module.weight.to(weights))
        states, cos = (
            torch.empty(1, 4096, 2048, dtype=weights, requires_grad=True),
            torch.empty(1, 4096, 64, dtype=weights),
        )

        def cost(fusions):
            with ExitStack() as stack:
                for fusion in fusions:
                    stack.enter_context(fusion.applied())
                traffic = stack.enter_context(Traffic(monkeypatch))
                with torch.autocast("cpu", torch.bfloat16):
                    output = layer(states, position_embeddings=(cos, cos))
                torch.autograd.grad(output, [states, *layer.parameters()], output)
            return traffic.launches, traffic.bytes - traffic.product_bytes

        (plain_launches, plain_bytes), (launches, moved) = cost([]), cost(find_fusions(layer))
    assert launches < 0.55 * plain_launches and moved < 0.5 * plain_bytes


class Free(torch.autograd.Function):
    """Stands in for attention, at no cost."""

    @staticmethod
    def forward(ctx, *states):
        ctx.empties = [part.new_empty(part.transpose(1, 2).shape).transpose(1, 2) for part in states]
        return ctx.empties[0].transpose(1, 2).new_empty(ctx.empties[0].transpose(1, 2).shape)

    @staticmethod
    def backward(ctx, grad):
        return tuple(ctx.empties)
