"""Sparse attention on trees, against the plain model on one row at a time."""

import pytest
import torch

from tests.text import tiny_tokenizer
from tests.tiny import SPARSE, assert_matches_plain, random_tree, relative_error, through_plain_model, tiny_model
from trl_ext import SFTConfig
from trl_ext.engine import Engine, sparse
from trl_ext.trainers.setup import load_policy


@pytest.mark.parametrize("name", SPARSE)
def test_trees_give_the_plain_logps_and_gradients_on_both_sides_of_the_indexers_budget(name):
    model = tiny_model(name).train()
    model.activation_checkpointing_enable()
    engine, long, short = Engine(model), random_tree(1, longest_branch=50), random_tree(2, longest_branch=10)
    assert engine.uses_trees and max(map(len, short)) < 32 < max(map(len, long)) - 20
    assert_matches_plain(engine, long)
    assert_matches_plain(engine, short, budget=12)


@pytest.mark.parametrize("name", ["glm_moe_dsa", "qwen4_text"])
def test_the_long_rows_above_are_really_sparse(name):
    model, tree = tiny_model(name), random_tree(1, longest_branch=50)
    logps, _ = through_plain_model(model, tree)
    with sparse.SparseLayers(model).choosing(512):
        assert relative_error(through_plain_model(model, tree)[0], logps) > 1e-3


@pytest.mark.parametrize("name", ["llama", *SPARSE])
def test_ddp_is_told_of_weights_that_get_no_gradient(name, tmp_path):
    model = tiny_model(name)
    model(torch.arange(3, 43)[None]).logits.sum().backward()
    has_unused = any(weight.grad is None for weight in model.parameters())
    load_policy(model, args := SFTConfig(tmp_path), {}, tiny_tokenizer(), None, is_scalar=False, is_hollow=False)
    assert bool(args.ddp_find_unused_parameters) == has_unused == (name in SPARSE)


def test_the_self_check_notices_wrong_keys_though_its_rows_are_within_the_budget(monkeypatch):
    to_nodes = sparse.WholeRows.to_nodes
    monkeypatch.setattr(sparse.WholeRows, "to_nodes", lambda *arguments: to_nodes(*arguments).clamp(max=0))
    assert not Engine(tiny_model("glm_moe_dsa")).uses_trees
