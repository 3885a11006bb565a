"""Fused replacements for a model's elementwise layers. Each is used only where it has matched the original."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from torch import nn

from trl_ext.engine.fusions import gates, norms, rotary
from trl_ext.patching import patched


@dataclass(frozen=True)
class Fusion:
    name: str
    patches: list[tuple[Any, str, Any]]  # an object, the name of its attribute, and the stand-in for that

    @contextmanager
    def applied(self) -> Iterator[None]:
        with ExitStack() as stack:
            for patch in self.patches:
                stack.enter_context(patched(*patch))
            yield


def find_fusions(model: nn.Module) -> tuple[Fusion, ...]:
    """The fusions of our own Triton kernels that apply to this model."""
    found = (
        Fusion("fused norms", norms.patches(model)),
        Fusion("fused rotary embeddings", rotary.patches(model)),
        Fusion("fused gated activations", gates.patches(model)),
    )
    return tuple(fusion for fusion in found if fusion.patches)


def sparing_adapter_casts(model: nn.Module) -> Fusion:
    """Stop PEFT from casting each LoRA layer's input to float32, since autocast would only cast it back."""
    layers = [module for module in model.modules() if getattr(module, "lora_variant", None) == {}]
    return Fusion("uncast adapter inputs", [(layer, "cast_input_dtype_enabled", False) for layer in layers])
