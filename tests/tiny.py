"""Tiny random models, random trees and the plain forward pass. Needs only torch and transformers."""

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoModelForSequenceClassification

from trl_ext.engine.walk import Walk
from trl_ext.sequences import TokenSequence

VOCABULARY = 384
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 512,
    "initializer_range": 0.15,  # large enough that attention is far from uniform
    "pad_token_id": 2,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
MIXED = {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
SHARED_KEYS = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "sliding_window": 7,
    "layer_types": MIXED["layer_types"] * 2,
    "vocab_size_per_layer_input": VOCABULARY + 8,
    "hidden_size_per_layer_input": 8,
}
LATENT = EXPERTS | {
    "num_key_value_heads": 4,
    "kv_lora_rank": 8,
    "q_lora_rank": 8,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8,
    "v_head_dim": 8,
    "n_routed_experts": 4,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 100.0,
    "short_factor": [1.0] * 4,
    "long_factor": [2.0, 3.0, 4.0, 5.0],
    "original_max_position_embeddings": 32,
}
ON_TREES = {
    "llama": {},
    "qwen2": {},
    "qwen3": {},
    "qwen3_moe": {**EXPERTS, "num_experts": 4},
    "mistral": {"sliding_window": 7},
    "gemma2": {**MIXED, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 1.5, "query_pre_attn_scalar": 4},
    "gemma3_text": MIXED,
    "gemma3n_text": SHARED_KEYS | {"activation_sparsity_pattern": [0.0] * 4, "laurel_rank": 4},
    "gemma4_text": SHARED_KEYS | {"global_head_dim": 8},
    "ministral3": {},
    "olmo3": MIXED,
    "smollm3": {},
    "glm4_moe": {**EXPERTS, "n_routed_experts": 4},
    "glm4_moe_lite": LATENT,
    "deepseek_v3": LATENT,
    "minimax_m2": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "laguna": {**EXPERTS, "num_experts": 4},
    "phi3": {},
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "gpt_neox": {},
    "gpt_oss": {**MIXED, "num_local_experts": 4, "num_experts_per_tok": 2},
    "cohere": {"logit_scale": 0.3},
    "granite": {"logits_scaling": 3.0},
    "phi": {},  # its head has a bias
    # These keep their window or chunk only in the mask.
    "qwen2_moe": {
        **MIXED,
        **EXPERTS,
        "use_sliding_window": True,
        "shared_expert_intermediate_size": 16,
        "num_experts": 4,
    },
    "phimoe": {"sliding_window": 7, "num_local_experts": 4, "router_jitter_noise": 0.0},
    "llama4_text": {
        "attention_chunk_size": 9,
        "num_local_experts": 2,
        "intermediate_size_mlp": 32,
        "no_rope_layers": [1, 0],
    },
    # These depend on length, and the random trees lie on both sides of their thresholds.
    "llama4_text/temperature": {"floor_scale": 64, "attn_scale": 2.0, "num_local_experts": 2, "no_rope_layers": [1, 0]},
    "phi3/longrope": {"rope_parameters": LONGROPE, "original_max_position_embeddings": 32},
    "llama/dynamic": {
        "rope_parameters": {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0},
        "max_position_embeddings": 32,
    },
}
LINEAR = {"layer_types": ["linear_attention", "full_attention"]}
DELTA_NET = LINEAR | {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
}
SHARED_EXPERT = {**EXPERTS, "num_experts": 4, "shared_expert_intermediate_size": 16}
CONVOLUTION = {"layer_types": ["conv", "full_attention"]}
MAMBA2 = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 4, "mamba_chunk_size": 8}
HYBRIDS = {
    "qwen3_next": DELTA_NET | SHARED_EXPERT,
    "qwen3_5_text": DELTA_NET,
    "qwen3_5_moe_text": DELTA_NET | SHARED_EXPERT,
    "olmo_hybrid": DELTA_NET,
    "kimi_linear": LINEAR
    | EXPERTS
    | {
        "num_local_experts": 4,
        "num_key_value_heads": 4,
        "linear_num_heads": 2,
        "linear_head_dim": 8,
        "kv_lora_rank": 8,
        "qk_rope_head_dim": 4,
        "qk_nope_head_dim": 8,
        "v_head_dim": 8,
    },
    "granitemoehybrid": LINEAR | MAMBA2 | {"num_local_experts": 4, "shared_intermediate_size": 16},
    "bamba": MAMBA2 | {"attn_layer_indices": [1]},
    "falcon_h1": MAMBA2 | {"mamba_d_ssm": 64},
    "nemotron_h": {
        "layer_types": ["linear_attention", "mlp", "full_attention"],
        "num_hidden_layers": 3,
        "mamba_num_heads": 4,
        "mamba_head_dim": 16,
        "ssm_state_size": 4,
        "n_groups": 2,
        "chunk_size": 8,
    },
    "lfm2": CONVOLUTION,
    "lfm2_moe": CONVOLUTION | EXPERTS | {"num_experts": 4, "num_dense_layers": 1},
    "lfm3": CONVOLUTION,
}
ON_PADDED_ROWS = {
    "mamba": {"state_size": 4},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 2, "mamba_d_state": 4},
    "bloom": {},
}
# With few heads, an indexer's scores would often tie at 0, and the model's own choice would be arbitrary.
QWEN4 = DELTA_NET | {"num_hidden_layers": 4, "layer_types": None, "indexer_budget": 32, "indexer_n_heads": 24}
SPARSE = {
    "glm_moe_dsa": LATENT | {"index_n_heads": 24, "index_head_dim": 16, "index_topk": 32},
    "qwen4_text": QWEN4,
    "qwen4_moe_text": QWEN4
    | SHARED_EXPERT
    | {"ple_layer_ids": [1], "ngram_vocab_size_base": 50, "ple_embed_dim": 32, "heads_per_ngram": 2},
    "deepseek_v4": EXPERTS
    | {
        "n_routed_experts": 4,
        "num_key_value_heads": 1,
        "q_lora_rank": 8,
        "o_lora_rank": 8,
        "o_groups": 2,
        "head_dim": 64,
        "index_n_heads": 24,
        "index_topk": 3,
        "sliding_window": 7,
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"],
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 8},
        "mlp_layer_types": ["hash_moe", "moe", "moe"],
    },
}
FAMILIES = ON_TREES | HYBRIDS | SPARSE | ON_PADDED_ROWS


def tiny_model(name="llama", attention=None, **overrides):
    settings = COMMON | FAMILIES.get(name, {}) | overrides
    config = AutoConfig.for_model(name.partition("/")[0], **settings)
    torch.manual_seed(0)
    # SDPA in transformers leaves out Gemma 2's soft cap, so eager attention is the truth there.
    return AutoModelForCausalLM.from_config(config, attn_implementation="eager" if name == "gemma2" else attention)


def tiny_classifier(name="llama", **overrides):
    settings = COMMON | FAMILIES.get(name, {}) | {"num_labels": 1} | overrides
    torch.manual_seed(0)
    return AutoModelForSequenceClassification.from_config(AutoConfig.for_model(name.partition("/")[0], **settings))


def tiny_t5():
    torch.manual_seed(0)
    sizes = {"vocab_size": VOCABULARY, "d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    return AutoModelForSeq2SeqLM.from_config(AutoConfig.for_model("t5", **sizes, decoder_start_token_id=0))


def random_tree(seed, count=7, longest_branch=24):
    """Sequences that branch from each other at random depths, with random holes in their masks."""
    rng = np.random.default_rng(seed)
    rows = []
    for _ in range(count):
        stem = rows[rng.integers(len(rows))] if rows and rng.random() < 0.8 else []
        stem = stem[: rng.integers(len(stem) // 2, len(stem) + 1)]
        added = rng.integers(0 if len(stem) > 1 else 2, longest_branch)
        rows.append([*stem, *rng.integers(3, VOCABULARY, added)])
    masks = [rng.random(len(row)) < 0.6 for row in rows]
    for mask in masks:
        mask[rng.integers(1, len(mask))] = True
    return [TokenSequence.of(row, mask) for row, mask in zip(rows, masks, strict=True)]


def plain_logits(model, sequence):
    """The float32 logits that predict the scored tokens, from the sequence run alone."""
    input_ids = torch.tensor(sequence.tokens, dtype=torch.long, device=model.device)[None]
    with torch.no_grad():
        model(input_ids[:, :1], use_cache=False)  # makes dynamic RoPE forget the previous row
    return model(input_ids, use_cache=False).logits[0, sequence.scored_positions - 1].float()


def plain_logps(model, sequence):
    targets = torch.tensor(sequence.tokens[sequence.scored], dtype=torch.long, device=model.device)
    return plain_logits(model, sequence).log_softmax(-1).gather(1, targets[:, None])[:, 0]


def relative_error(got, want):
    return ((got.double() - want.double()).norm() / want.double().norm()).item()


def take_gradient(model):
    """All gradients as one vector. Clears them."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    gradient = torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in parameters])
    model.zero_grad()
    return gradient


def token_weights(logps, number):
    return torch.randn(len(logps), generator=torch.Generator().manual_seed(number)).to(logps.device)


def through_plain_model(model, sequences):
    """Log-probs, and the gradient of a randomly weighted sum of them."""
    results = []
    for number, sequence in enumerate(sequences):
        results.append(plain_logps(model, sequence))
        (results[-1] @ token_weights(results[-1], number)).backward()
    return torch.cat(results).detach(), take_gradient(model)


def through_engine(engine, sequences, budget=None):
    """The same as `through_plain_model`."""
    groups = [[number] for number in range(len(sequences))] if budget else [list(range(len(sequences)))]
    plan = engine.plan(sequences, groups, budget=budget, longest_in_pieces=engine.longest_in_pieces)
    walk, results = Walk(sequences, engine.device), {}
    with engine.active():
        for (piece,) in plan.micro_steps:
            with torch.set_grad_enabled(piece.visit != "ahead"):
                scores = walk.run(piece, engine.score)
            if piece.visit != "ahead":
                results |= zip(piece.rows, scores.by_sequence(scores.logps), strict=True)
                parts = [results[number] @ token_weights(results[number], number) for number in piece.rows]
                sum(parts, scores.table[:0].sum()).backward()
    return torch.cat([results[number] for number in sorted(results)]).detach(), take_gradient(engine.model)


def assert_matches_plain(engine, sequences, tolerance=1e-4, budget=None):
    got = through_engine(engine, sequences, budget)
    want = through_plain_model(engine.model, sequences)
    assert relative_error(got[0], want[0]) < tolerance
    assert relative_error(got[1], want[1]) < tolerance
