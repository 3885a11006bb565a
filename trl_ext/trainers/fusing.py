"""`torch_compile` and `use_liger_kernel`. The engine applies them behind its self-check, in place of `Trainer`."""

import os
from contextlib import AbstractContextManager
from typing import Any

import transformers.trainer
from accelerate.utils import DynamoBackend
from transformers import TrainingArguments

from trl_ext.engine.fusions import Fusion
from trl_ext.engine.fusions.on_request import LIGER_LOSSES, compiled_layers, liger_kernels
from trl_ext.errors import InputError, import_extra
from trl_ext.patching import patched


def take_launcher_options(args: TrainingArguments) -> None:
    """`accelerate launch --dynamo_backend` asks for compiling too."""
    backend = os.environ.get("ACCELERATE_DYNAMO_BACKEND", "no").lower()
    if backend != "no" and args.torch_compile_backend is None:
        args.torch_compile_backend = backend
        args.torch_compile_mode = args.torch_compile_mode or os.environ.get("ACCELERATE_DYNAMO_MODE")


def check_options(args: TrainingArguments) -> None:
    if args.liger_kernel_config and not args.use_liger_kernel:
        raise InputError("`liger_kernel_config` needs `use_liger_kernel`.")
    for name in LIGER_LOSSES:
        if (args.liger_kernel_config or {}).get(name):
            raise InputError(f"Leave `{name}` out of `liger_kernel_config`. The engine's own head is fused already.")
    if args.use_liger_kernel:
        import_extra("liger_kernel", "liger")


def requested_fusions(model: Any, args: TrainingArguments) -> list[Fusion]:
    fusions = []
    if args.use_liger_kernel:
        fusions.append(liger_kernels(model, args.liger_kernel_config))
    if args.torch_compile:
        fusions.append(compiled_layers(model, args.torch_compile_backend, args.torch_compile_mode))
    return fusions


def stop_accelerate_compiling(accelerator: Any) -> None:
    """It would compile the whole model, and so again for each tree."""
    accelerator.state.dynamo_plugin.backend = DynamoBackend.NO


def without_trainers_liger() -> AbstractContextManager[None]:
    """`Trainer.train` would change the model for good, and unchecked."""
    return patched(transformers.trainer, "apply_liger_kernel", lambda *_: None)
