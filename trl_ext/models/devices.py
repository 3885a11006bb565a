"""What this machine computes on."""

import torch
from accelerate.utils import gather_object


def total_memory(device: torch.device) -> float | None:
    """The memory of the run's smallest GPU in bytes, or `None` without one. All processes call this together."""
    if device.type != "cuda":
        return None
    return min(gather_object([torch.cuda.get_device_properties(device).total_memory]))


def has_fast_fp16_alone() -> bool:
    """Whether the GPU has tensor cores for fp16 but not for bf16, as a T4 or a V100 does."""
    return torch.cuda.is_available() and not torch.version.hip and torch.cuda.get_device_capability()[0] == 7


def cpu_has_bf16() -> bool:
    return any(has for name, has in torch.cpu.get_capabilities().items() if "bf16" in name)


def has_bf16(device: torch.device) -> bool:
    """Whether the device supports bf16 in hardware. Emulated bf16 is slower than float32."""
    return cpu_has_bf16() if device.type == "cpu" else device.type == "cuda" and torch.cuda.is_bf16_supported(False)
