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
# These differ from DPO in where their pairs come from, or in a term that the reference values leave off.
SAME_LOSS = {"online_dpo": "dpo", "spin": "dpo", "fpo": "dpo"}
NOT_BUILT = {"rm", "kd", "fpo_entity_score"}
CASES = [case for case in REFERENCE["cases"] if case["name"] not in NOT_BUILT]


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


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_case(case):
    inputs, expected = tensors(REFERENCE["inputs"][case["input"]]), case["expected"]
    assert expected.keys() <= {"loss", "grad", "state"}
    leaves = {name: inputs[name].requires_grad_() for name in expected["grad"]}
    sides = [
        Answers(*(inputs[pattern.format(side)] for pattern in ("policy_{}", "{}_mask", "ref_{}", "{}_log_sum_sq")))
        for side in ("chosen", "rejected")
    ]
    options = case["params"] | tensors(case.get("extra", {}))
    if "state" in case:
        options["state"] = Running(**case["state"])
    if case["name"] in ("kto", "bco"):
        loss = unpaired_loss(case["name"], sides, options)
    else:
        loss = getattr(objectives, SAME_LOSS.get(case["name"], case["name"]))(Pairs(*sides), **options).mean()
    assert_close(loss, expected["loss"])
    for name, gradient in zip(
        leaves, torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True), strict=True
    ):
        assert_close(gradient, expected["grad"][name])
    for name, value in expected.get("state", {}).items():
        assert_close(getattr(options["state"], name), value)
