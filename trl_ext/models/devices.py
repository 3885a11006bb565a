"""What this machine computes on."""

import torch


def best_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def cpu_has_bf16() -> bool:
    return any(has for name, has in torch.cpu.get_capabilities().items() if "bf16" in name)


def has_bf16(device: torch.device) -> bool:
    """In hardware. Emulated, it is slower than float32."""
    return cpu_has_bf16() if device.type == "cpu" else device.type == "cuda" and torch.cuda.is_bf16_supported(False)
