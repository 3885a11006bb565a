"""The CUDA path: its index logic on the CPU, and the kernel itself where there is a GPU."""

from itertools import pairwise

import pytest
import torch

from tests.tiny import (
    assert_matches_plain,
    random_tree,
    relative_error,
    through_engine,
    through_plain_model,
    tiny_model,
)
from trl_ext.engine import Engine
from trl_ext.engine.attention import fused
from trl_ext.engine.attention.spans import Reach, Spans
from trl_ext.engine.tree import fold
from trl_ext.sequences import TokenSequence

FUSED = ["llama", "gpt2", "mistral", "gemma3_text", "llama4_text"]


def flash_attention_by_definition(q, k, v, cu_q, cu_k, max_q, max_k, *, scale, window_size, enable_gqa):
    """Query i of n sees key j of m if `i + m - n - left <= j <= i + m - n + right`."""
    assert cu_q.dtype == cu_k.dtype == torch.int32 and (cu_q[-1], cu_k[-1]) == (len(q), len(k))
    assert (max_q, max_k) == (cu_q.diff().max(), cu_k.diff().max())
    if enable_gqa:
        k, v = (states.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for states in (k, v))
    (left, right), outputs = window_size, []
    for (q0, q1), (k0, k1) in zip(pairwise(cu_q.tolist()), pairwise(cu_k.tolist()), strict=True):
        ahead = torch.arange(k0 - k1, 0) - torch.arange(q0 - q1, 0)[:, None]
        visible = (ahead <= right) & ((ahead >= -left) | (left < 0))
        scores = torch.einsum("qhd,khd->hqk", q[q0:q1], k[k0:k1]) * scale
        outputs.append(torch.einsum("hqk,khd->qhd", scores.masked_fill(~visible, -torch.inf).softmax(-1), v[k0:k1]))
    return torch.cat(outputs)


def count_calls(monkeypatch, kernel):
    calls = []
    monkeypatch.setattr(fused, "varlen_attn", lambda *args, **kwargs: calls.append(1) or kernel(*args, **kwargs))
    return calls


@pytest.mark.parametrize("name", FUSED)
def test_one_call_a_layer_with_the_right_indices(name, monkeypatch):
    engine = Engine(tiny_model(name))
    engine.may_fuse = True
    monkeypatch.setattr(fused, "supports", lambda query, value: True)
    calls = count_calls(monkeypatch, flash_attention_by_definition)
    for seed in range(3):
        assert_matches_plain(engine, random_tree(seed))
    assert len(calls) == 3 * 2


def test_torch_accepts_the_call():
    tree = fold([sequence.tokens for sequence in random_tree(0)])
    spans = Spans(tree, Reach(window=7), torch.device("meta"))
    query, key = (torch.empty(len(tree.tokens), heads, 8, device="meta", dtype=torch.bfloat16) for heads in (4, 2))
    assert fused.attend(query, spans.gather(key), spans.gather(key), spans, 1.0).shape == query.shape


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*FUSED, "gemma2", "gpt_oss"])
def test_float32_on_cuda_is_exact(name):
    engine = Engine(tiny_model(name).cuda())
    assert engine.uses_trees
    assert_matches_plain(engine, random_tree(0, longest_branch=120))
    # 64 keys make the mask's strides look aligned, while the shorter branches' corners of it are not.
    rows = [[*range(10, 30), *[token] * length] for token, length in ((5, 9), (6, 45), (7, 14))]
    assert_matches_plain(engine, [TokenSequence.of(row, [1] * len(row)) for row in rows])


@pytest.mark.gpu
@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("name", FUSED)
def test_the_fused_kernel_is_as_accurate_as_the_plain_model_in_bf16(name, checkpointing, monkeypatch):
    model, tree = tiny_model(name).cuda().train(), random_tree(0, count=20, longest_branch=90)
    if checkpointing:
        model.activation_checkpointing_enable()
    exact = through_plain_model(model, tree)
    with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
        plain = through_plain_model(model, tree)
    engine = Engine(model, autocast=torch.bfloat16)
    calls = count_calls(monkeypatch, fused.varlen_attn)
    ours = through_engine(engine, tree)
    assert len(calls) == (4 if checkpointing else 2)
    for got, rival, want in zip(ours, plain, exact, strict=True):
        assert relative_error(got, want) < 1.5 * relative_error(rival, want)
