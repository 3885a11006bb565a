"""Losses, gradients and running statistics against values computed elsewhere, in float64."""

import json
import os
from pathlib import Path

import pytest
import torch

from trl_ext import objectives
from trl_ext.objectives import Answers, Pairs, Running

FOLDER = Path(os.environ.get("TRL_EXT_REFERENCE_DIR") or Path(__file__).parent / "reference")
REFERENCE = json.loads((FOLDER / "preference.json").read_bytes())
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
