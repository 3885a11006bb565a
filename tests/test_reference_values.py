"""Losses, gradients and running statistics against values computed elsewhere, in float64."""

import inspect
import json
import os
from pathlib import Path

import pytest
import torch

from trl_ext import objectives
from trl_ext.objectives import Answers, Pairs, Running, advantages, corrections, policy

FOLDER = Path(os.environ.get("TRL_EXT_REFERENCE_DIR") or Path(__file__).parent / "reference")
REFERENCE, POLICY, ADVANTAGE = (
    json.loads((FOLDER / f"{name}.json").read_bytes()) for name in ("preference", "policy", "advantage")
)
# These differ from DPO in where their pairs come from.
SAME_LOSS = {"online_dpo": "dpo", "spin": "dpo"}


def tensors(arrays):
    return {name: torch.tensor(values, dtype=torch.float64) for name, values in arrays.items()}


def assert_close(got, want):
    got, want = (torch.as_tensor(value, dtype=torch.float64) for value in (got, want))
    torch.testing.assert_close(got, want, rtol=REFERENCE["rtol"], atol=REFERENCE["atol"])


def unpaired_loss(name, sides, options):
    """The chosen answers are the desirable rows."""
    options = dict(options)
    if name == "kto":
        options["kl_log_ratios"] = options.pop("policy_kl_logps") - options.pop("ref_kl_logps")
    else:
        assert options.pop("reward_shift") == ("state" in options)
    width = max(side.mask.shape[1] for side in sides)
    columns = [
        torch.cat([torch.nn.functional.pad(getattr(side, field), (0, width - side.mask.shape[1])) for side in sides])
        for field in ("per_token_logps", "mask", "ref_per_token_logps")
    ]
    desirable = torch.arange(len(columns[0])) < len(sides[0].mask)
    rows_per_unit = 2 if name == "bco" else 1  # BCO's values are for a pair, and KTO's for a row
    return rows_per_unit * getattr(objectives, name)(Answers(*columns), desirable, **options).mean()


def distillation_loss(inputs, alpha, temperature):
    logits = inputs["student_logits"]
    logps = logits.log_softmax(-1).gather(-1, inputs["targets"].long()[..., None])[..., 0]
    divergences = objectives.teacher_divergence(logits, inputs["teacher_logits"], temperature=temperature)
    return objectives.kd(logps, divergences, alpha, temperature)[inputs["mask"].bool()].mean()


def offline_loss(name, inputs, options):
    if name == "rm":
        return objectives.rm(**inputs, **options).mean()
    if name == "kd":
        return distillation_loss(inputs, **options)
    sides = [
        Answers(*(inputs[pattern.format(side)] for pattern in ("policy_{}", "{}_mask", "ref_{}", "{}_log_sum_sq")))
        for side in ("chosen", "rejected")
    ]
    if name in ("kto", "bco"):
        return unpaired_loss(name, sides, options)
    return getattr(objectives, SAME_LOSS.get(name, name))(Pairs(*sides), **options).mean()


@pytest.mark.parametrize("case", REFERENCE["cases"], ids=lambda case: case["id"])
def test_case(case):
    inputs, expected = REFERENCE["inputs"][case["input"]], case["expected"]
    if case["name"] == "fpo_entity_score":
        rows = zip(inputs["prompt_entities"], inputs["response_entities"], strict=True)
        assert_close([objectives.fpo_entity_score(*row, **case["params"]) for row in rows], expected["score"])
        return
    assert expected.keys() <= {"loss", "grad", "state"}
    inputs = tensors(inputs)
    leaves = {name: inputs[name].requires_grad_() for name in expected["grad"]}
    options = case["params"] | tensors(case.get("extra", {}))
    if "state" in case:
        options["state"] = Running(**case["state"])
    loss = offline_loss(case["name"], inputs, options)
    assert_close(loss, expected["loss"])
    for name, gradient in zip(
        leaves, torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True), strict=True
    ):
        assert_close(gradient, expected["grad"][name])
    for name, value in expected.get("state", {}).items():
        assert_close(getattr(options["state"], name), value)


def policy_results(name, inputs, options):
    if name.startswith("rollout_"):
        result = getattr(corrections, name)(policy.Samples(**inputs), **options)
        return {"weights" if name == "rollout_weights" else "mask": result}
    aggregation = options.pop("aggregation", "seq_mean_token_mean")  # which gives a loss on whole answers its mean
    weights = policy.token_weights(inputs["mask"], aggregation, options.pop("max_length", None))
    if name == "value_loss":
        losses = policy.value_loss(inputs["values"], inputs["old_values"], inputs["returns"], **options)
        return {"loss": (losses * weights).sum()}
    samples = policy.Samples(**inputs | {"rollout_logps": None})
    if name == "kl":
        per_token = policy.kl(samples.logps, samples.ref_logps, **options)
        return {"loss": (per_token * weights).sum(), "per_token": per_token}
    shared = {key: options.pop(key) for key in inspect.signature(policy.policy_loss).parameters if key in options}
    return {"loss": policy.policy_loss(policy.LOSSES[name](samples, **options), samples, weights, **shared)}


@pytest.mark.parametrize("case", POLICY["cases"], ids=lambda case: case["id"])
def test_policy_case(case):
    inputs, expected = tensors(POLICY["inputs"][case["input"]]), dict(case["expected"])
    gradients = expected.pop("grad", {})
    for name in gradients:
        inputs[name].requires_grad_()
    results = policy_results(case["name"], inputs, case["params"] | tensors(case.get("extra", {})))
    for name, want in expected.items():
        assert_close(results[name], want)
    for name, want in gradients.items():
        assert_close(*torch.autograd.grad(results["loss"], inputs[name], retain_graph=True), want)


@pytest.mark.parametrize("case", ADVANTAGE["cases"], ids=lambda case: case["id"])
def test_advantage_case(case):
    outcomes = advantages.Outcomes(**tensors(ADVANTAGE["inputs"][case["input"]]))
    estimate = advantages.ESTIMATORS[case["name"]](outcomes, **case["params"])
    for name, want in case["expected"].items():
        assert_close(getattr(estimate, name), want)
