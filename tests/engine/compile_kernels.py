"""Compile every kernel for real cards, at the sizes of real models, with no card at hand. Prints what each needs.

Run it without TRITON_INTERPRET.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from tests.devices import on_launch
from trl_ext.engine import Divergence
from trl_ext.engine.attention.spans import Layer, Reach
from trl_ext.engine.kernels import decode, gate, head, norm, rotary
from trl_ext.engine.tiles import Formula, LogitTransform, Tile, Upstream
from trl_ext.step.half import fused
from trl_ext.step.half.rounding import AdamStep


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, requires_grad=dtype.is_floating_point)


def launch_all():
    for width, dtype in ((128, torch.bfloat16), (4096, torch.float32), (5376, torch.bfloat16)):
        norm.rms_norm(
            empty(99, width, dtype=dtype), empty(width, dtype=dtype), 1e-6, 1.0, torch.bfloat16
        ).sum().backward()
    for is_gelu in (False, True):
        gate.gated(empty(9, 14336), empty(9, 14336), is_gelu).sum().backward()
    for size, angles, half in ((128, 128, 64), (256, 64, 32), (64, 32, 32)):
        cos = torch.empty(1, 9, angles)
        rotary.rotate(empty(1, 9, 28, size), cos, cos, half, torch.bfloat16).sum().backward()
    values, logits, capped = torch.empty(9), empty(9, 16384), LogitTransform(1.0, 30.0)
    formulas = [Formula(LogitTransform()), Formula(capped, True, True)]
    formulas += [Formula(capped, True, False, Divergence(kind), capped) for kind in ("forward_kl", "reverse_kl", "js")]
    for formula in formulas:
        arithmetic = head.FusedTileArithmetic(formula, values.long(), values)
        tile = Tile(0, logits, logits if formula.divergence else None)
        arithmetic.summarise(tile)
        arithmetic.gradient(tile, Upstream(*[values] * 9))
    arithmetic.js_terms(tile, values, values)
    layers = {
        (64, 64): Layer(Reach(window=128), 0.1, sinks=empty(32)),
        (128, 128): Layer(Reach(), 0.1),
        (192, 128): Layer(Reach(chunk=8192), 0.1),
        (256, 256): Layer(Reach(window=4096), 0.1, softcap=50.0),
    }
    for (size, value_size), layer in layers.items():
        indices = empty(1, 16, dtype=torch.long), empty(1, dtype=torch.long), empty(dtype=torch.long)
        decode.attend(empty(16, 32, size), empty(1, 8, 999, size), empty(1, 8, 999, value_size), *indices, 500, layer)
    weight, step = empty(4096, 4096), AdamStep(1.0, 1e-6, 0.9, 0.999, 0.5, 1e-8)
    fused.add(weight, weight, key=7)
    fused.adamw(weight, empty(4096, 4096, dtype=torch.uint8), weight, weight, weight, step, key=2**31 - 1)


def compile_for(target, kernel, arguments, constants):
    """As `JITFunction.run` does, which would ask the driver for its target."""
    backend = make_backend(target)
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    bound, specialization, options = bind(*arguments, **constants)
    options, signature, constexprs, attributes = kernel._pack_args(backend, constants, bound, specialization, options)
    return triton.compile(ASTSource(kernel, signature, constexprs, attributes), target, vars(options))


def spilled_bytes(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(compiled.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])


if __name__ == "__main__":
    launches = []
    on_launch(
        pytest.MonkeyPatch(), lambda kernel, grid, *given, **constants: launches.append((kernel, given, constants))
    )
    launch_all()
    for kernel, arguments, constants in launches:
        compiled = compile_for(GPUTarget("cuda", int(sys.argv[1]), 32), kernel, arguments, constants)
        needs = {
            "shared": compiled.metadata.shared,
            "spilled": spilled_bytes(compiled),
            "uses_tensor_cores": bool(re.search(r"mma(_async)?\.sync", compiled.asm["ptx"])),
        }
        print(json.dumps({"kernel": f"{kernel.fn.__module__.rpartition('.')[2]}.{kernel.fn.__name__}", **needs}))
