"""Where and how this process computes."""

from dataclasses import dataclass, field

import torch


def best_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


@dataclass(frozen=True)
class Runtime:
    """What the layers below the trainers need to know of a run. The defaults suit one plain process.

    A trainer's config gives its own as `config.runtime`.
    """

    device: torch.device = field(default_factory=best_device)
    mixed_precision: torch.dtype | None = None  # bfloat16 or float16
    rank: int = 0
    world_size: int = 1
    trust_remote_code: bool = False
    tf32: bool = False

    @property
    def is_main(self) -> bool:
        return self.rank == 0
